"""Backwards that go through different layers may follow one another without ``retain_graph``, as on one device."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fxdp
from fxdp.runtime.cuda_graphs.recording import GraphPool
from fxdp.runtime.history import nodes_behind
from tests.support.parity import assert_trains_like_one_device, model_of


def heads(self, x):
    hidden = self.a(x).tanh()
    return hidden.sin(), self.b(hidden).tanh()


def normalised_heads(self, x):
    return heads(self, x - self.a(x).mean(0))


def towers(self, x):
    return self.a(x).tanh(), self.b(x).tanh()


def first_only(net, model, x):
    return net(x)[0]


def each_its_own_weights(net, model, x):
    first, second = net(x)
    found = torch.autograd.grad(first.sum(), model.a.weight)
    return found, torch.autograd.grad(second.square().sum(), model.b.weight)


def head_after_a_step(net, model, x):
    first, second = net(x)
    first.sum().backward()
    with torch.no_grad():
        model.a.weight.mul_(0.5)
    second.square().sum().backward(inputs=list(model.b.parameters()))


def adversaries(net, model, x):
    first, second = net(x)
    (first[:, :3] * second.detach() + second).sum().backward(inputs=list(model.a.parameters()))
    (first[:, :3] - second.square()).sum().backward(inputs=list(model.b.parameters()))


def with_a_call_between(net, model, x):
    first, second = net(x)
    second.sum().backward(inputs=[model.b.weight])
    later = net(2 * x)
    first.sum().backward()
    return later


def hidden_states(self, x):
    first = self.a(x).tanh()
    second = self.a(first).tanh()
    return self.b(second).sigmoid(), first, second


def saliency_after_the_first_layer(net, model, x):
    last, first, second = net(x)
    first.sum().backward()
    return torch.autograd.grad(last.sum() + second.sum(), second)


CASES = [
    (heads, each_its_own_weights),
    (heads, head_after_a_step),
    (normalised_heads, each_its_own_weights),
    (towers, adversaries),
]


@pytest.mark.parametrize(("forward", "call"), CASES)
def test_without_cuda_graphs(devices, forward, call):
    assert_trains_like_one_device(model_of(forward), devices, call=call)


@pytest.mark.parametrize(("forward", "call"), [*CASES, (hidden_states, saliency_after_the_first_layer)])
def test_after_a_replay(graph_devices, forward, call):
    calls = iter([first_only] * 2 * 3 + [call] * 2 * 3)  # each step calls the twin and then the net
    options = {"call": lambda *args: next(calls)(*args), "rows": (7,) * 6, "tolerance": 1e-3}
    assert fxdp.report(assert_trains_like_one_device(model_of(forward), graph_devices, **options)).graph_replays > 0


def test_another_call_between_the_two(graph_devices):
    options = {"call": with_a_call_between, "rows": (7,) * 4, "tolerance": 1e-3}
    assert_trains_like_one_device(model_of(heads), graph_devices, **options)


def test_a_backward_for_some_weights_is_replayed(graph_devices):
    def call(net, model, x):
        net(x)[1].sum().backward(inputs=[model.b.weight])

    net = assert_trains_like_one_device(model_of(heads), graph_devices, call=call, rows=(7,) * 9, tolerance=1e-3)
    assert fxdp.report(net).graph_replays >= 2 * 8 + 2 * 7  # on two replicas; the first replay learns its backward


def test_a_backward_through_the_freed_layers_raises(graph_devices):
    model = model_of(heads)(graph_devices[0])
    net = fxdp.parallelize(model, graph_devices)
    for _ in range(4):
        first, second = net(torch.randn(6, 4))
        first.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(second.sum(), model.a.weight)


def test_a_gradient_that_a_replay_can_no_longer_give_raises(graph_devices):
    def forward(self, x):
        hidden = self.a(x).tanh()
        return self.b(hidden).tanh(), hidden.sin(), hidden

    net = fxdp.parallelize(model_of(forward)(graph_devices[0]), graph_devices)
    for _ in range(4):
        first, second, hidden = net(torch.randn(6, 4))
        (first.sum() + second.sum()).backward()
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(second.sum() + hidden.sum(), hidden)


def test_a_second_head_never_gives_a_hidden_state_too_little_gradient(graph_devices):
    def forward(self, x):
        hidden = self.a((early := self.a(x)).tanh())
        return self.b(hidden).tanh(), self.c(hidden).sin(), early, hidden

    model = model_of(forward, c=lambda _: torch.nn.Linear(4, 4))(graph_devices[0])
    net = fxdp.parallelize(model, graph_devices)
    for _ in range(4):
        first, second, _, hidden = net(torch.randn(6, 4))
        first.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(second.sum() + hidden.sum(), [hidden, model.c.weight])


def test_an_unused_head_costs_no_second_pool_and_keeps_none_alive(graph_devices, monkeypatch):
    pools, make = [], GraphPool.__init__
    monkeypatch.setattr(GraphPool, "__init__", lambda own, *args: pools.append(weakref.ref(own)) or make(own, *args))
    net, kept = fxdp.parallelize(model_of(heads)(graph_devices[0]), graph_devices), []
    for _ in range(5):
        kept.append(net(torch.randn(6, 4)))
        kept[-1][0].sum().backward()
    gc.disable()
    try:
        del net
        assert [pool() for pool in pools] == [None]
    finally:
        gc.enable()


def test_ordinary_steps_sum_the_gradients_in_one_node(devices):
    net = fxdp.parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(devices[0]), devices)
    for _ in range(2):
        loss = net(torch.randn(6, 4)).sum()
        torch.autograd.grad(loss, list(net.parameters()))
    assert sum("Broadcast" in node.name() for node in nodes_behind([loss])) == 1
