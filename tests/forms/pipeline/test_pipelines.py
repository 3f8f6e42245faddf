"""A model on several devices gives one device's result, and the devices work at the same time."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fxdp
from fxdp.in_place import net_of
from fxdp.runtime.ops import grouped
from fxdp.virtual import counters
from tests.forms.pipeline.support import (
    WIDTH,
    assert_pipelines_like_one_device,
    chain_of,
    in_order,
    llama,
    text,
    under_a_device_map,
    vectors,
)
from tests.support.costs import use_gpu_costs
from tests.support.parity import assert_same, gradients, saved_and_loaded

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")


def by_hand(model, devices):
    for layer, device in zip((model.a, model.b, model.c), devices, strict=True):
        layer.to(device)


def moving_its_values(self, x):
    for layer in (self.a, self.b, self.c):
        x = layer(x.to(layer.weight.device)).tanh()
    return x


def with_a_skip(self, x):
    first = self.a(x)
    return self.c(self.b(first.tanh()).relu_() + first) * self.scale.to(x.device)


def returning_a_hidden_state(self, x):
    hidden = self.a(x).tanh()
    return hidden.sum(1), self.c(self.b(hidden).tanh())


def with_a_loss(self, x):
    labels = x.argmax(1).masked_fill(x[:, 0] > 0.5, -100)
    return F.cross_entropy(in_order(self, x), labels, reduction="sum")


def counting_its_calls(self, x):
    self.calls += 1
    self.b.count.add_(1)
    return in_order(self, x)


def with_a_counter():
    model = chain_of(counting_its_calls, calls=lambda: 0)()
    model.b.register_buffer("count", torch.zeros(()))
    return model


def in_checkpoints(reentrant):
    def forward(self, x):
        x = self.a(x)
        for layer in (self.b, self.c):
            x = checkpoint(lambda x, layer=layer: x + layer(x.sin()).tanh(), x, use_reentrant=reentrant)
        return x

    return forward


PLACED = {
    "a chain": chain_of(in_order),
    "a skip connection": chain_of(with_a_skip, scale=lambda: torch.linspace(1, 2, WIDTH)),
    "two results": chain_of(returning_a_hidden_state),
    "a loss with ignored labels": chain_of(with_a_loss),
    "a buffer that it updates": with_a_counter,
    "checkpoints": chain_of(in_checkpoints(False)),
    "reentrant checkpoints": chain_of(in_checkpoints(True)),
}


def test_a_model_that_was_placed_by_hand(devices):
    model = assert_pipelines_like_one_device(chain_of(moving_its_values), devices, place=by_hand)
    assert model(torch.ones(6, WIDTH).to(devices[0])).device == devices[2]  # as without fxdp


@pytest.mark.parametrize("name", PLACED)
def test_a_model_that_fxdp_places(devices, name):
    assert_pipelines_like_one_device(PLACED[name], devices)


@pytest.mark.parametrize("place", [under_a_device_map, None], ids=["device_map", "placed"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_llama(devices, place, is_tied):
    def build():
        model = llama(tie_word_embeddings=is_tied)
        if is_tied:
            model.gradient_checkpointing_enable()
        return model

    assert_pipelines_like_one_device(build, devices, text, place=place, rows=(7, 1, 12))


def test_the_experts_of_a_mixture_sort_each_shards_tokens(devices, monkeypatch):
    hf, histc = pytest.importorskip("transformers"), torch.histc
    monkeypatch.setattr(torch, "histc", lambda x, **options: histc(x.float(), **options))  # the CPU counts no integers
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3)
    calls, product = [], grouped.grouped_product
    monkeypatch.setattr(grouped, "grouped_product", lambda *args: calls.append(args) or product(*args))
    options = {"rows": (2,), "longest": 0.9, "call": lambda model, **batch: model(**batch).loss}
    assert_pipelines_like_one_device(lambda: hf.MixtralForCausalLM(config), devices[:2], text, **options)
    assert len(calls) == 2 * 2  # for each shard and product, none of which waits for its device


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_gets_a_mask_only_where_the_plain_models_does(devices, is_packed):
    def inputs(rows):
        positions = {"position_ids": torch.tensor([0, 1, 0, 1]).repeat(rows, 1)} if is_packed else {}
        return {"input_ids": torch.randint(16, (rows, 4)), **positions}

    build = functools.partial(llama, num_hidden_layers=1, vocab_size=256, use_cache=False)
    model = assert_pipelines_like_one_device(build, devices[:2], inputs, rows=(2,), longest=0.9)
    parts = (part for part in net_of(model)._dispatcher.program.modules() if isinstance(part, torch.fx.GraphModule))
    assert {node.kwargs.get("is_causal") for part in parts for node in part.graph.nodes} == {None, not is_packed}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_sequence_of_checkpoints(devices, reentrant):
    def forward(self, x):
        return checkpoint_sequential([self.b, torch.tanh, self.c, torch.sin, torch.cos], 2, self.a(x), reentrant)

    assert_pipelines_like_one_device(chain_of(forward), devices, rows=(6,))


def test_several_forwards_before_a_backward_and_a_second_derivative(devices):
    def call(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return slope, model(x.flip(0)) * model(2 * x)

    assert_pipelines_like_one_device(chain_of(in_order), devices, call=call, rows=(9, 9), longest=0.7)


@pytest.mark.parametrize("place", [by_hand, None], ids=["by hand", "placed"])
def test_backward_sees_later_edits_to_the_input_and_the_result(devices, place):
    def call(model, x):
        result = model(x)
        x.data.mul_(-2)
        result.data.clamp_(-0.1, 0.1)
        return result

    build = chain_of(moving_its_values)
    assert_pipelines_like_one_device(build, devices, place=place, call=call, rows=(9, 9))


def with_hidden_states(self, x):
    states = []
    for layer in (self.a, self.b, self.c):
        states.append(x := x.to(layer.weight.device).sin())
        x = x + layer(x)
        states.append(x)
    return *states[1:], x.square().sum(1) - x.mean()


def with_a_loss_on_a_hidden_state(model, x):
    first, *_, last = model(x)
    return first.square().sum() + last.sum().to(first.device)


def hooking_hidden_states(model, x):
    first, second, third, *_, last = model(x)
    third.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    first.retain_grad()
    (last.sum() + second.sum().to(last.device)).backward()
    return first.grad


def asking_for_their_gradients(model, x):
    *states, last = model(x)
    return torch.autograd.grad(last.sum(), states, create_graph=True)


def test_results_from_the_middle_do_not_make_the_shards_wait(devices):
    build = chain_of(with_hidden_states)
    assert_pipelines_like_one_device(build, devices, place=by_hand, call=with_a_loss_on_a_hidden_state)


@pytest.mark.parametrize("call", [hooking_hidden_states, asking_for_their_gradients])
def test_results_from_the_middle_get_their_gradients(devices, call):
    options = {"place": by_hand, "call": call, "rows": (9, 9), "longest": None}
    model = assert_pipelines_like_one_device(chain_of(with_hidden_states), devices, **options)
    assert fxdp.report(model).calls == {"pipeline": 1, "single": 1}


@pytest.mark.parametrize("call", [hooking_hidden_states, asking_for_their_gradients])
def test_the_copies_of_a_placed_models_hidden_states_get_their_gradients(devices, call):
    model = assert_pipelines_like_one_device(
        chain_of(with_hidden_states), devices, call=call, rows=(9, 9), longest=None
    )
    assert {result.device for result in model(x=torch.ones(9, WIDTH).to(devices[0]))} == {devices[0]}


def hooking_under_a_gradient_penalty(model, x):
    first, second, third, *_, last = model(x.requires_grad_())
    seen = []
    third.register_hook(lambda grad: grad.tanh())
    second.register_hook(lambda grad: seen.append(grad.detach()))
    first.retain_grad()
    slopes = torch.autograd.grad(last.square().mean(), [x, model.b.weight], create_graph=True)
    sum(slope.square().sum().to(x.device) for slope in slopes).backward()
    return [own.detach() for own in (*slopes, *seen, first.grad)]


def asking_for_their_second_derivatives(model, x):
    first, _, third, *_, last = model(x.requires_grad_())
    slopes = torch.autograd.grad(last.square().mean(), [x, third, model.c.weight], create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum().to(x.device) for slope in slopes), [first, third])


def asking_only_after_a_first_backward(model, x):
    first, *_, last = model(x)
    last.square().mean().backward(create_graph=True)
    (found,) = torch.autograd.grad(model.c.weight.grad.square().sum(), first)
    model.zero_grad()
    return found


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("place", [by_hand, None], ids=["by hand", "placed"])
@pytest.mark.parametrize(
    "call", [hooking_under_a_gradient_penalty, asking_for_their_second_derivatives, asking_only_after_a_first_backward]
)
def test_results_from_the_middle_get_their_second_derivatives(devices, call, place):
    options = {"place": place, "call": call, "rows": (4,), "longest": None, "microbatches": 2}
    model = assert_pipelines_like_one_device(chain_of(with_hidden_states), devices, **options)
    assert fxdp.report(model).calls["pipeline"] >= 1


def test_a_hessian_vector_product_is_cheaper_if_only_the_loss_is_held(devices, monkeypatch):
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **kwargs: calls.append(1) or grad(*args, **kwargs))
    model = fxdp.parallelize_(chain_of(with_hidden_states)(), devices, pipeline=True, microbatches=1)

    def count(held):
        results, weights = model(torch.randn(4, WIDTH).to(devices[0]))[held], list(model.parameters())
        slopes = grad(results[-1].square().mean(), weights, create_graph=True)
        calls.clear()
        grad(sum(slope.sum().to(devices[0]) for slope in slopes), weights)
        return len(calls)

    assert count(slice(-1, None)) + 4 <= count(slice(None))  # the weights and biases of two layers


def with_side_results(self, x):
    *states, last = with_hidden_states(self, x)
    return *states, *(state.to(x.device).cos() for state in states[::2]), last


@pytest.mark.parametrize("call", [with_a_loss_on_a_hidden_state, None, hooking_hidden_states])
def test_results_that_branch_off_between_hidden_states_do_not_make_the_shards_wait(devices, call):
    options = {"longest": None, "rows": (6,)} if call is hooking_hidden_states else {"rows": (12,)}
    assert_pipelines_like_one_device(chain_of(with_side_results), devices, place=by_hand, call=call, **options)


def test_a_dead_end_does_not_make_the_shards_wait_at_later_hidden_states(devices):
    def forward(self, x):
        unused = self.a.bias * x
        return unused, unused.sin(), *with_hidden_states(self, x)

    options = {"place": by_hand, "call": lambda model, x: model(x)[-1], "rows": (12,)}
    assert_pipelines_like_one_device(chain_of(forward), devices, **options)


def test_a_placed_model_stays_pipelined_if_a_result_on_its_first_device_is_used_further(devices):
    def forward(self, x):
        hidden = self.b(self.a(x).tanh())
        return hidden, (logits := self.a(self.c(hidden))), logits.logsumexp(1)

    assert_pipelines_like_one_device(chain_of(forward), devices, rows=(12, 12), longest=0.7)


def test_a_hidden_state_that_leads_to_two_heads_gets_its_gradient_and_spares_the_other_heads_hooks(devices):
    def forward(self, x):
        hidden = self.b(self.a(x)).tanh()
        return hidden, hidden.sin(), self.c(hidden)

    def call(model, x):
        hidden, first, _ = model(x)
        assert hidden.device == first.device == x.device
        if next(retains):
            hidden.retain_grad()
        with model.c.weight.register_hook(lambda grad: grad + 1):
            first.sum().backward()
        return hidden.grad if hidden.retains_grad else None

    retains = iter([False, False, True, True])  # each step calls the twin too
    assert_pipelines_like_one_device(chain_of(forward), devices, call=call, rows=(9, 9), longest=None)


def test_two_towers_that_return_hidden_states_may_each_have_a_backward(devices):
    def forward(self, x):
        first, second = self.a(x).tanh(), self.c(self.b(x)).tanh()
        return first, first.sin(), second, second.sin()

    def call(model, x):
        _, first, _, second = model(x)
        first.sum().backward()
        return second

    assert_pipelines_like_one_device(chain_of(forward), devices, call=call, rows=(9,), longest=None)


def test_batch_norm_uses_the_whole_batch_and_the_report_says_that_the_devices_take_turns(devices):
    def build():
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, affine=False)) for _ in range(3))
        return nn.Sequential(*blocks)

    options = {"call": lambda model, x: model(x), "rows": (9, 5), "longest": None, "tolerance": 1e-3}
    report = fxdp.report(assert_pipelines_like_one_device(build, devices, **options))
    assert report.form == "single" and "one device at a time" in " ".join(str(report).split())


def test_each_shard_draws_its_own_dropout_mask_and_a_checkpoint_repeats_it(devices):
    def forward(self, x):
        return checkpoint(lambda x: F.dropout(self.c(self.b(self.a(x)))), x, use_reentrant=False)

    model = fxdp.parallelize_(chain_of(forward)(), devices, pipeline=True)
    (result := model(torch.ones(12, WIDTH).to(devices[0]))).sum().backward()
    kept = (result != 0).cpu()
    assert len(kept.unique(dim=0)) > 6
    assert_same(model.c.bias.grad.cpu(), 2.0 * kept.sum(0))


def uncaptured(self, x):
    hidden = self.body(x)
    return checkpoint(lambda h: self.head(h) + x, hidden if hidden.isfinite().all() else x, use_reentrant=False)


def test_the_submodule_of_a_model_that_cannot_be_captured_is_pipelined(devices):
    def build():
        model = type("Model", (nn.Module,), {"forward": uncaptured})()
        model.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
        model.head = nn.Linear(WIDTH, WIDTH)
        return model

    assert_pipelines_like_one_device(build, devices)


@pytest.mark.parametrize("place", [under_a_device_map, None], ids=["device_map", "placed"])
def test_generate_gives_one_devices_tokens_without_a_trace(devices, place):
    model, prompt = llama().eval(), torch.randint(3, 16, (3, 4)).to(devices[0])
    twin, settings = copy.deepcopy(model).to(devices[0]), {"max_new_tokens": 3, "num_beams": 2, "pad_token_id": 0}
    if place:
        place(model, devices)
    fxdp.parallelize_(model, devices, pipeline="auto" if place else True)
    assert_same(model.generate(prompt, **settings), twin.generate(prompt, **settings))
    assert fxdp.report(model).traces == 0


def test_a_net_with_a_criterion_and_a_batch_on_the_cpu_also_after_pickling(devices):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    twin, x, y = copy.deepcopy(model), torch.randn(9, WIDTH), torch.randint(WIDTH, (9,))
    net = fxdp.parallelize(model, devices, criterion=nn.CrossEntropyLoss(), pipeline=True)
    (expected := F.cross_entropy(twin(x), y)).backward()
    for own in (copy.deepcopy(net), saved_and_loaded(net), net):
        (loss := own(x, target=y)).backward()
        assert fxdp.report(own).form == "pipeline"
        assert_same(loss, expected.to(devices[0]))
        assert_same([grad.cpu() for grad in gradients(own).values()], list(gradients(twin).values()))


@pytest.mark.parametrize("place", [by_hand, None], ids=["by hand", "placed"])
def test_a_function_of_a_model_that_is_given_as_an_argument(devices, place):
    def step(model, x):
        return model(x).square().mean()

    model, x = chain_of(moving_its_values)(), torch.randn(12, WIDTH)
    expected = step(model, x).item()
    if place:
        place(model, devices)
    parallel = fxdp.parallelize(step, devices, pipeline="auto" if place else True)
    assert parallel(model, x.to(devices[0])).item() == pytest.approx(expected)
    assert fxdp.report(parallel).form == "pipeline"
    assert [layer.weight.device for layer in (model.a, model.b, model.c)] == list(devices)


def test_inference_is_pipelined(devices):
    model, x = chain_of(in_order)(), torch.randn(12, WIDTH)
    expected = model(x).detach().to(devices[0])
    fxdp.parallelize_(model, devices, pipeline=True)
    with torch.inference_mode():
        counters.products.clear(), counters.clocks.clear()
        assert_same(model(x.to(devices[0])), expected)
    assert max(counters.clocks.values()) <= 0.5 * counters.products.total()


def test_the_number_of_shards_follows_the_work_unless_it_is_given(devices, monkeypatch):
    def shards(**options):
        net = fxdp.parallelize(chain_of(in_order)(), devices, pipeline=True, **options)
        net(**vectors(24))
        return next(row.found for row in fxdp.report(net).rows if row.location == "batch")

    assert (shards(), shards(microbatches=5), shards(microbatches=99)) == ("12 shards", "5 shards", "24 shards")
    use_gpu_costs(monkeypatch.setattr)
    assert shards() == "1 shard"
