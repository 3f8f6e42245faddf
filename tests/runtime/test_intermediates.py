"""Results that the user gets from the middle of a region: one replay, and one device's gradients in any use."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fxdp
from fxdp.runtime.cuda_graphs import bulk_gather
from tests.support.costs import change_costs
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, model_of


def forward(self, x):
    first = self.a(x)
    side, second = self.c(x).transpose(0, 1).sin(), self.c(first.tanh()) + first
    third = self.a(second.tanh() * side.transpose(0, 1) - second.mean(0)) + first
    return self.b(third.tanh()).square().mean(), first, side, second, third


def normalised(self, x):
    first = self.norm(self.a(x))
    side, second = self.c(x), self.c(first.tanh()) + first
    third = self.norm(second.tanh() * side)
    return self.b(third.tanh()).square().mean(), first, side, second, third


def build(function=forward):
    return model_of(function, c=lambda _: nn.Linear(4, 4), norm=lambda _: nn.BatchNorm1d(4))


def loss_alone(loss, *_):
    loss.backward()


def retained(loss, *hidden):
    for tensor in hidden:
        tensor.retain_grad()
    loss.backward()
    return [tensor.grad for tensor in hidden]


def hook_that_scales(loss, first, side, second, third):
    seen = []
    second.register_hook(lambda grad: -3 * grad)
    first.register_hook(lambda grad: seen.append(grad.clone()))
    loss.backward()
    return seen


def hook_on_the_node(loss, first, side, second, third):
    second.grad_fn.register_prehook(lambda grads: tuple(2 * grad for grad in grads))
    loss.backward()


def hook_and_then_an_edit(loss, first, side, second, third):
    second.register_hook(lambda grad: 2 * grad)
    (loss + second.add_(1).sum()).backward()


def detached(loss, first, *_):
    first.detach_()
    loss.backward()


def penalty(loss, first, side, second, third):
    second.retain_grad()
    (slope,) = torch.autograd.grad(loss, first, create_graph=True)
    slope.square().sum().backward()
    return slope.detach()


def hook_before_a_second_backward(loss, first, *_):
    loss.backward(retain_graph=True)
    first.register_hook(torch.zeros_like)
    loss.backward()


def hook_off_the_path(loss, first, side, second, third):
    for tensor in (first, side):
        tensor.register_hook(lambda grad: 2 * grad)
    second.sum().backward()


SCRIPTS = {
    "a hook off the path": hook_off_the_path,
    "retained": retained,
    "a hook that scales": hook_that_scales,
    "a hook on the node": hook_on_the_node,
    "a hook and then an edit": hook_and_then_an_edit,
    "detached": detached,
    "a second loss": lambda loss, first, side, second, third: (loss + second.square().sum()).backward(),
    "another loss alone": lambda loss, first, side, second, third: second.square().sum().backward(),
    "gradients at them": lambda loss, *hidden: torch.autograd.grad(loss, hidden),
    "of one at another": lambda loss, first, side, second, third: torch.autograd.grad(second.cos().sum(), first),
    "unconnected": lambda loss, first, side, second, third: torch.autograd.grad(second.sum(), side, allow_unused=True),
    "a penalty": penalty,
    "a hook before a second backward": hook_before_a_second_backward,
}


@pytest.fixture(params=["plain", "lazy"])
def results(request, monkeypatch):
    if request.param == "lazy":
        change_costs(monkeypatch.setattr, plain_bytes=32)


def replays_of_a_step(net, x):
    before = fxdp.report(net).graph_replays
    loss_alone(*net(x))
    return fxdp.report(net).graph_replays - before


@pytest.mark.parametrize("function", [forward, normalised])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_starts_to_use_them_gets_one_devices_gradients(graph_devices, results, function, script):
    steps = {}

    def call(net, model, x):
        step = steps[model] = steps.get(model, -1) + 1
        found = (SCRIPTS[script] if step in (2, 4) else loss_alone)(*(outputs := net(x)))
        return [tensor.detach() for tensor in outputs], found

    net = assert_trains_like_one_device(build(function), graph_devices, call=call, rows=(7,) * 5, tolerance=1e-3)
    assert fxdp.report(net).graph_replays >= 4


def test_they_end_a_region_only_once_their_gradients_are_watched(graph_devices):
    net, x = fxdp.parallelize(build()(graph_devices[0]), graph_devices), torch.randn(6, 4)
    assert [replays_of_a_step(net, x) for _ in range(3)] == [0, 2, 2]
    retained(*net(x))
    assert [replays_of_a_step(net, x) for _ in range(2)][-1] > 2


def test_the_second_run_draws_what_the_replay_drew(graph_devices):
    def dropping(self, x):
        first = F.dropout(self.a(x))
        second = F.dropout(self.c(first))
        return F.dropout(self.b(second)).square().sum(), first, second

    net, found = fxdp.parallelize(build(dropping)(graph_devices[0]), graph_devices), []
    for script in (loss_alone, loss_alone, loss_alone, retained):
        torch.manual_seed(1)
        net.zero_grad()
        script(*net(torch.ones(64, 4)))
        found.append(gradients(net.module))
    assert_same(found[3], found[2])


@pytest.mark.parametrize("script", [loss_alone, retained, penalty, None])
def test_nothing_keeps_them_after_backward(graph_devices, script):
    net, x = fxdp.parallelize(build()(graph_devices[0]), graph_devices), torch.randn(6, 4)
    for _ in range(2):
        loss_alone(*net(x))
    gc.disable()
    try:
        loss, *hidden = net(x)
        references = list(map(weakref.ref, hidden))
        if script:
            script(loss, *hidden)
        del hidden
        loss = loss if script in (loss_alone, retained) else None
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_sum_of_them_in_place_leaves_no_cycle(graph_devices):
    net, x = fxdp.parallelize(build()(graph_devices[0]), graph_devices), torch.randn(6, 4)
    for _ in range(2):
        loss_alone(*net(x))
    _, first, _, _, third = net(x)
    reference = weakref.ref(first.add_(third))
    del _, first, third
    assert reference() is None


def test_the_second_run_starts_from_the_buffers_that_forward_found(graph_devices):
    def averaging(self, x):
        self.level.mul_(0.5).add_(x.detach().mean(0) + 1)
        return forward(self, self.c(x) * self.level.clone())

    def call(net, model, x):
        step = steps[model] = steps.get(model, -1) + 1
        return (retained if step == 2 else loss_alone)(*net(x))

    members, steps = {"c": lambda _: nn.Linear(4, 4), "level": lambda _: nn.Buffer(torch.zeros(4))}, {}
    assert_trains_like_one_device(model_of(averaging, **members), graph_devices, call=call, rows=(7,) * 3)


def test_a_language_model_that_returns_its_cache_is_one_replay_each_way(graph_devices):
    config = hf.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )

    def call(net, model, tokens):
        output = net(input_ids=tokens, labels=tokens, use_cache=True)
        return output.loss, [layer.keys.detach() for layer in output.past_key_values.layers]

    def inputs(rows):
        return (torch.randint(32, (rows, 5)),)

    net = assert_trains_like_one_device(
        lambda device: hf.LlamaForCausalLM(config).to(device), graph_devices, inputs, call=call, rows=(6,) * 4
    )
    assert fxdp.report(net).graph_replays == 3 * 2


def test_an_encoder_and_decoder_with_position_biases_is_replayed(graph_devices):
    import transformers as hf

    def build(device):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)).to(device)

    def inputs(rows):
        return {"input_ids": torch.randint(16, (rows, 5)), "labels": torch.randint(16, (rows, 3))}

    options = {"call": lambda net, model, **batch: net(**batch).loss, "rows": (4,) * 3, "tolerance": 1e-3}
    assert fxdp.report(assert_trains_like_one_device(build, graph_devices, inputs, **options)).graph_replays == 4


@pytest.mark.parametrize("script", ["a second loss", "a penalty"])
def test_small_ones_leave_each_device_in_one_copy(devices, simulated_graphs, monkeypatch, script):
    steps, sent, send = {}, [], bulk_gather.send
    monkeypatch.setattr(bulk_gather, "send", lambda value, device: sent.append(value.device) or send(value, device))

    def call(net, model, x):
        step = steps[model] = steps.get(model, -1) + 1
        found = (SCRIPTS[script] if step == 2 else loss_alone)(*(outputs := net(x)))
        return [(tensor.detach(), tensor.stride()) for tensor in outputs], found

    assert_trains_like_one_device(build(), devices, call=call, rows=(7,) * 3, tolerance=1e-3, spread=False)
    assert sent == 2 * list(devices[1:])
