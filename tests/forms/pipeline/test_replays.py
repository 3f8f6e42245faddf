"""A pipeline's stages replay as CUDA graphs. On GPUs these are real; elsewhere they are simulated."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.forms.pipeline import test_pipelines as models
from tests.forms.pipeline.support import (
    WIDTH,
    assert_pipelines_like_one_device,
    chain_of,
    in_order,
    llama,
    text,
    under_a_device_map,
)
from tests.support.costs import SPREAD_ALL, change_costs
from tests.support.parity import assert_same, backward_from

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::fxdp.FxdpWarning", "error:The AccumulateGrad node"),
]


@pytest.fixture
def cards(request, monkeypatch):
    """Two distinct devices that capture graphs, and on which small models get many shards."""
    change_costs(monkeypatch.setattr, rows_per_matrix=0, **SPREAD_ALL)
    if torch.cuda.device_count() == 1:
        pytest.skip("a pipeline needs two devices")
    if torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(2)]
    request.getfixturevalue("simulated_graphs")
    return request.getfixturevalue("devices")[:2]


def follows_with_replays(build, cards, *args, rows=(6, 6, 6, 5, 5, 6), **options):
    model = assert_pipelines_like_one_device(build, cards, *args, rows=rows, longest=None, tolerance=1e-3, **options)
    assert fxdp.report(model).graph_replays > 0, fxdp.report(model)
    return model


@pytest.mark.parametrize("name", models.PLACED)
def test_each_step_is_one_forward_and_one_backward_replay(cards, name):
    model = follows_with_replays(models.PLACED[name], cards, rows=(6,) * 4)
    before = fxdp.report(model).graph_replays
    backward_from(model(x=torch.randn(6, WIDTH).to(cards[0])))
    assert (fxdp.report(model).form, fxdp.report(model).graph_replays) == ("pipeline", before + 2)


def test_as_many_shards_as_devices_are_replayed_too(cards):
    follows_with_replays(chain_of(in_order), cards, rows=(6,) * 3, microbatches=len(cards))


def test_each_length_that_repeats_is_replayed(cards):
    lengths = iter((3, 5, 7) * 4)

    def sequences(rows):
        return {"x": torch.randn(rows, next(lengths), WIDTH)}

    model = follows_with_replays(chain_of(in_order), cards, sequences, rows=(4,) * 12, microbatches=2)
    before = fxdp.report(model).graph_replays
    for length in (3, 5, 7):
        backward_from(model(x=torch.randn(4, length, WIDTH).to(cards[0])))
    assert fxdp.report(model).graph_replays == before + 3 * 2


def test_a_llama_under_a_device_map_whose_loss_leaves_out_its_other_results(cards):
    options = {"place": under_a_device_map, "call": lambda model, **batch: model(**batch).loss, "rows": (4,) * 4}
    assert fxdp.report(follows_with_replays(llama, cards, text, **options)).graph_replays == 2 * 2


def several_forwards(model, x):
    return model(x) * model(x.flip(0))


def without_gradients(model, x):
    with torch.no_grad():
        return model(x)


def with_later_edits(model, x):
    result = model(x)
    for tensor in (x, result, model.b.weight):
        tensor.data.mul_(-0.9)
    return result


def with_a_batch_of_gradients(model, x):
    return torch.autograd.grad(model(x).sum(0)[:2], model.a.weight, torch.eye(2).to(x.device), is_grads_batched=True)


@pytest.mark.parametrize("call", [several_forwards, without_gradients, with_later_edits, with_a_batch_of_gradients])
def test_ways_to_call(cards, call):
    follows_with_replays(chain_of(lambda self, x: in_order(self, x).sigmoid()), cards, call=call)


def by_hand(model, cards):
    for layer, device in zip((model.a, model.b, model.c), (*cards, cards[1]), strict=True):
        layer.to(device)


@pytest.mark.parametrize(
    "later", [models.hooking_hidden_states, models.asking_for_their_gradients, models.hooking_under_a_gradient_penalty]
)
def test_results_from_the_middle_of_a_replay_get_their_gradients(cards, later):
    calls = iter([models.with_a_loss_on_a_hidden_state] * 2 * 4 + [later] * 2)  # each step calls the twin too
    options = {"place": by_hand, "call": lambda model, x: next(calls)(model, x.requires_grad_()), "rows": (6,) * 5}
    follows_with_replays(chain_of(models.with_hidden_states), cards, **options)


def test_autocast(cards):
    def call(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x).float()

    options = {"call": call, "rows": (6,) * 4, "longest": None, "tolerance": 0.03}
    assert fxdp.report(assert_pipelines_like_one_device(chain_of(in_order), cards, **options)).graph_replays > 0


def test_dropout_differs_between_shards_and_steps_and_backward_has_its_masks(cards):
    def forward(self, x):
        return checkpoint(lambda h: F.dropout(self.c(h)), self.b(F.dropout(self.a(x))), use_reentrant=False)

    model, masks = fxdp.parallelize_(chain_of(forward)(), cards, pipeline=True, shares=[1, 2]), []
    for _ in range(5):
        model.zero_grad()
        (result := model(torch.ones(8, WIDTH).to(cards[0]))).sum().backward()
        masks.append((result != 0).cpu())
        assert_same(model.c.bias.grad.cpu(), 2.0 * masks[-1].sum(0))
    assert len(torch.cat(masks).unique(dim=0)) > 30
    assert fxdp.report(model).graph_replays > 0


def test_a_pipeline_with_little_free_memory_does_without_cuda_graphs(cards, monkeypatch):
    monkeypatch.setattr("fxdp.forms.pipeline.form.free_bytes", lambda device: 100)
    model = assert_pipelines_like_one_device(chain_of(in_order), cards, rows=(6,) * 4, longest=None, tolerance=1e-3)
    assert fxdp.report(model).graph_replays == 0
    assert "little free memory" in [row.found for row in fxdp.report(model).rows]


def test_the_hook_of_a_weight_outside_the_loss_is_not_called(cards):
    def call(model, x):
        with model.c.weight.register_hook(lambda grad: grad + 1):
            model(x)[0].square().sum().backward()

    def forward(self, x):
        hidden = self.b(self.a(x).tanh())
        return hidden.sin(), self.c(hidden)

    follows_with_replays(chain_of(forward), cards, call=call, rows=(6,) * 4)


def with_each_kind_of_product(self, x):
    first = self.a(x[:, None].expand(-1, 2, -1)).relu_().sum(1)
    hidden = torch.addmm(self.b.bias, first, self.b.weight).tanh()
    return self.c(F.linear(hidden, self.c.weight).tanh()) + self.c.weight[0]


def with_a_gradient_penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).square().sum(), model.a.weight, create_graph=True)
    return grad


@pytest.mark.parametrize("last_call", [lambda model, x: model(x), with_a_gradient_penalty])
def test_a_replay_adds_up_the_gradients_of_matrices_within_their_products(cards, monkeypatch, last_call):
    added, add = set(), torch.Tensor.addmm_
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, *pair: added.add(total.data_ptr()) or add(total, *pair))
    calls = iter([lambda model, x: model(x)] * 2 * 3 + [last_call] * 2)  # each step calls the twin too
    options = {"call": lambda model, x: next(calls)(model, x), "rows": (6,) * 4}
    follows_with_replays(chain_of(with_each_kind_of_product), cards, **options)
    assert len(added) >= 3
