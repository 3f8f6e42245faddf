"""Backward sees an edit through ``.data`` to a call's inputs and results, as it does on one device."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import fxdp
from fxdp.runtime.copies.refresh import Refresh
from fxdp.runtime.weights.replica_weights import ReplicaWeights
from fxdp.virtual import traffic
from tests.support.costs import SPREAD_ALL, change_costs
from tests.support.parity import assert_trains_like_one_device, model_of


def plain(self, x):
    return (self.b(self.a(x).tanh()).sigmoid(),)


def hidden_states(self, x):
    first = self.a(x).tanh()
    second = self.a(first).tanh()
    return first, second, self.b(second).sigmoid()


def opened(self, x):
    hidden = self.a(x)
    return (self.tail(hidden if hidden.isfinite().all() else x),)


MODELS = {
    "one stage": plain,
    "a view of the input": lambda self, x: plain(self, x[:, None]),
    "two stages": lambda self, x: plain(self, x - self.a(x).mean(0)),
    "a region": hidden_states,
    "BatchNorm first": lambda self, x: plain(self, self.norm(x)),
    "islands": opened,
    "nothing saved": lambda self, x: (self.b(self.a(x + 1)),),
}


def build(name):
    tail = lambda _: nn.Sequential(nn.Linear(4, 9), nn.Sigmoid())  # noqa: E731
    return model_of(MODELS[name], tail=tail, norm=lambda _: nn.BatchNorm1d(4))


def edit_the_input(net, model, x):
    outputs = net(x := x.clone())
    x.data.mul_(-2)
    return outputs[-1]


def edit_the_results(net, model, x):
    outputs = net(x)
    for output in outputs:
        output.data.clamp_(0.45, 0.55)
    return 2 * outputs[-1]  # and nothing of the script holds them any more


@pytest.mark.parametrize("call", [edit_the_input, edit_the_results])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_without_cuda_graphs(devices, request, name, call, is_lazy):
    if is_lazy:
        request.getfixturevalue("all_lazy")
    assert_trains_like_one_device(build(name), devices, call=call, capture="auto", tolerance=1e-3)


@pytest.mark.parametrize("call", [edit_the_input, edit_the_results])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_compared", [False, True])
def test_with_cuda_graphs(graph_devices, monkeypatch, name, call, is_compared):
    if name == "BatchNorm first" and graph_devices[0].type != "cuda":
        pytest.skip("a simulated capture records BatchNorm's formula, which saves other tensors")
    change_costs(monkeypatch.setattr, compared_bytes=1 if is_compared else 2**20)
    change_costs(monkeypatch.setattr, **SPREAD_ALL)
    options = {"call": call, "rows": (7,) * 4, "capture": "auto", "tolerance": 1e-3}
    assert fxdp.report(assert_trains_like_one_device(build(name), graph_devices, **options)).graph_replays > 0


def rebind_the_input(net, model, x):
    outputs = net(x := x.clone())
    x.data = x.data * -2
    return outputs[-1]


def rebind_the_results(net, model, x):
    outputs = net(x)
    for output in outputs:
        output.data = output.data.clamp(0.45, 0.55)
    return outputs


def rebind_the_weights(net, model, x):
    outputs = net(x.requires_grad_())
    for weight in model.parameters():
        weight.data = weight.data * -1.5
    return outputs


REBINDINGS = [rebind_the_input, rebind_the_results, rebind_the_weights]


@pytest.mark.parametrize("call", REBINDINGS)
@pytest.mark.parametrize("name", ["one stage", "a view of the input", "a region", "BatchNorm first", "islands"])
def test_an_assignment_reaches_only_what_has_saved_the_tensor_itself(devices, name, call):
    assert_trains_like_one_device(build(name), devices, call=call, capture="auto", tolerance=1e-3)


@pytest.mark.parametrize("call", REBINDINGS)
def test_assignments_where_cuda_graphs_would_be_replayed(graph_devices, call):
    def forward(self, x):
        hidden = self.a(x).tanh()
        return hidden, self.b(hidden * self.a.bias)

    assert_trains_like_one_device(model_of(forward), graph_devices, call=call, rows=(7,) * 4, tolerance=1e-3)


def scaled(self, x):
    return (self.b(self.a(x).tanh() * self.a.bias * x),)


@pytest.mark.parametrize("call", REBINDINGS)
@pytest.mark.parametrize(
    "forward", [scaled, hidden_states, MODELS["two stages"], lambda self, x: (h := self.a(x), *scaled(self, h))]
)
def test_the_first_assignment_follows_a_replay(graph_devices, forward, call):
    def usual(net, model, x):
        return net(x.requires_grad_(call is rebind_the_weights))[-1]

    calls = iter([usual] * 2 * 3 + [call] * 2)  # each step calls the twin and then the net
    options = {"call": lambda *args: next(calls)(*args), "rows": (7,) * 4, "tolerance": 1e-3}
    assert fxdp.report(assert_trains_like_one_device(model_of(forward), graph_devices, **options)).graph_replays > 0


def test_an_assignment_to_the_target_of_a_lazy_result(devices, all_lazy):
    def call(net, model, x):
        loss = nn.functional.mse_loss(net(x)[0], target := x[:, :3].clone())
        target.data = target.data + 1
        return loss

    assert_trains_like_one_device(build("one stage"), devices, call=call)


def test_the_weights_of_a_layer_that_got_a_packed_sequence(devices):
    def forward(self, x):
        return self.rnn(rnn.pack_padded_sequence(x, [3] * len(x), batch_first=True))[1]

    def call(net, model, x):
        output = net(x)
        model.rnn.weight_hh_l0.data.mul_(-2)
        return output

    build = model_of(forward, rnn=lambda _: nn.GRU(4, 4))
    assert_trains_like_one_device(build, devices, lambda rows: (torch.randn(rows, 3, 4),), call=call, capture="auto")


def test_the_weights_of_a_recurrent_layer_under_cuda_graphs(graph_devices):
    def call(net, model, x):
        output = net(x)[0]
        model.weight_hh_l0.data.mul_(-2)
        return output

    def forward(self, x):
        return self.rnn(x)[:1]

    build = model_of(forward, rnn=lambda _: nn.GRU(4, 4, batch_first=True))
    options = {"call": lambda net, model, x: call(net, model.rnn, x), "rows": (7,) * 3, "tolerance": 3e-3}
    assert_trains_like_one_device(build, graph_devices, lambda rows: (torch.randn(rows, 3, 4),), **options)


def test_a_late_backward_leaves_the_static_memory_of_the_next_call_alone(graph_devices, monkeypatch):
    def forward(self, x):
        return (self.a(x), self.b(x)) if x.isfinite().all() else None

    def call(net, model, x):
        first, second = net(x)
        first.square().sum().backward()
        third, _ = net(x.flip(1))  # in the memory of the first
        second.square().sum().backward()
        return third

    change_costs(monkeypatch.setattr, **SPREAD_ALL)
    assert_trains_like_one_device(model_of(forward), graph_devices, call=call, rows=(7,) * 4, capture="auto")


def written_after_a_gather(self, x):
    hidden = self.a(x)
    distance = torch.pdist(hidden).mean()
    hidden += x
    return self.b(hidden), distance


@pytest.mark.parametrize(
    "forward", [written_after_a_gather, lambda self, x: [self.a(x).tanh()[:, None].expand(-1, 3, -1)]]
)
def test_a_refill_without_an_edit_changes_nothing(graph_devices, forward):
    assert_trains_like_one_device(model_of(forward), graph_devices, call=lambda net, _, x: net(x)[0])


def test_without_an_edit_nothing_is_sent_again_or_kept_after_backward(devices):
    net = fxdp.parallelize(nn.Sequential(nn.Linear(256, 1), nn.Sigmoid()).to(devices[0]), devices)
    gc.disable()
    try:
        for _ in range(2):
            loss = net(x := torch.randn(300, 256).to(devices[0])).sum()
            size, memory = x.nbytes, weakref.ref(x.untyped_storage())
            del x
            traffic.clear()
            loss.backward()
        assert sum(traffic.values()) < size / 20
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("depth", [3, 9])
def test_the_checks_in_backward_grow_linearly_with_the_batch_norm_layers(devices, monkeypatch, depth):
    calls, run_once, refresh = [], Refresh.run_once, ReplicaWeights.refresh
    monkeypatch.setattr(Refresh, "run_once", lambda *args: calls.append("hook") or run_once(*args))
    monkeypatch.setattr(ReplicaWeights, "refresh", lambda *args: calls.append("weights") or refresh(*args))
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.BatchNorm1d(4), nn.Linear(4, 4))))
    fxdp.parallelize(model.to(devices[0]), devices)(torch.randn(9, 4)).sum().backward()
    assert 0 < calls.count("hook") <= 2 * len(devices)
    assert depth <= calls.count("weights") <= depth + 1
