"""After an error or Ctrl-C the next call is right. On a GPU the graphs are real; elsewhere they are simulated."""

import contextlib
import copy
import dataclasses
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import fxdp
from fxdp.concurrency import interrupts
from fxdp.runtime.cuda_graphs import replay, segment
from tests.support import ROOT
from tests.support.parity import assert_same, asserting, gradients, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore:The shapes of output")

WRAPPERS = {
    "graph": lambda model, devices: fxdp.parallelize(model, devices),
    "replica": lambda model, devices: fxdp.parallelize(model, devices, capture="eager"),
    "drop-in": fxdp.DataParallel,
}


class Unwelcome(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture(params=["replica", "drop-in"])
def wrap_per_shard(request):
    """Under these the user's code itself runs on each replica."""
    return WRAPPERS[request.param]


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that was started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def notes(caught):
    return "\n".join(getattr(caught.value, "__notes__", ()))


def thread_state():
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
    return modes, torch.overrides.has_torch_function((torch.empty(0),)), stream


def assert_next_calls_are_right(net, model, *args, calls=3):
    twin = copy.deepcopy(model)
    for _ in range(calls):
        found = []
        for subject, module in ((net, model), (twin, twin)):
            module.zero_grad()
            (output := subject(*args)).square().sum().backward()
            found.append((output, gradients(module)))
        assert_same(*found)


def with_gradients(model, *args):
    """The parameters and gradients that a fault must leave alone."""
    model(*args).sum().backward()
    return copy.deepcopy((model.state_dict(), gradients(model)))


def poisoned(device):
    x = torch.rand(9, 4, device=device)
    x[-1] = -1
    return x


# --- The model raises ---


def test_an_error_in_one_replicas_forward(devices, wrap_per_shard):
    def forward(self, x):
        if (x < 0).any():
            raise Unwelcome(7, "negative")
        return layers(self, x)

    model, good = model_of(forward)(devices[0]), torch.rand(9, 4, device=devices[0])
    net, before = wrap_per_shard(model, devices), with_gradients(model, good)
    with pytest.raises(Unwelcome, match="7: negative") as caught:
        net(poisoned(devices[0]))
    assert "Raised in replica 2 on vdev:2." in notes(caught)
    assert 'raise Unwelcome(7, "negative")' in str(caught.traceback[-1].statement)
    assert_same((model.state_dict(), gradients(model)), before)
    assert_next_calls_are_right(net, model, good)


@pytest.mark.parametrize("name", ["graph", "drop-in"])
def test_an_operator_that_fails_in_a_graph_is_traced_to_the_users_line(devices, name):
    def forward(self, ids):
        return self.b(self.table(ids))

    model, good = model_of(forward, table=lambda _: nn.Embedding(9, 4))(devices[0]), torch.arange(9).to(devices[0])
    net, before = WRAPPERS[name](model, devices), with_gradients(model, good)
    with pytest.raises(IndexError) as caught:
        net(good + 1)
    assert "Raised in replica 2 on vdev:2." in notes(caught)
    assert "return self.b(self.table(ids))" in notes(caught)
    assert_same((model.state_dict(), gradients(model)), before)
    assert_next_calls_are_right(net, model, good)
    assert fxdp.report(net).form == "graph"


def test_an_assert_on_a_tensor_stops_the_model_where_it_stands(graph_devices):
    norms = dict.fromkeys(("first", "second"), lambda _: nn.BatchNorm1d(4))
    model, good = model_of(asserting, **norms)(graph_devices[0]), torch.rand(9, 4, device=graph_devices[0])
    twin, net = copy.deepcopy(model), fxdp.parallelize(model, graph_devices, sync_batchnorm=True, capture="graph")
    for _ in range(3):
        bad = poisoned(graph_devices[0])
        for subject in (net, twin):
            with pytest.raises(AssertionError, match="negative"):
                subject(bad)
        assert_same(model.state_dict(), twin.state_dict())
        assert_same(net(good), twin(good), tolerance=1e-3)


def test_an_error_that_the_model_catches(devices, wrap):
    def forward(self, x):
        try:
            return torch.linalg.cholesky(self.a(x) * 0)
        except RuntimeError:
            return self.a(x)

    model = model_of(forward)(devices[0])
    assert_next_calls_are_right(wrap(model, devices), model, torch.randn(7, 4, 4, device=devices[0]))


@pytest.mark.parametrize("name", ["replica", "drop-in"])
def test_activations_go_with_the_error(devices, name):
    def forward(self, x):
        hidden = self.a(x)
        made.append(weakref.ref(hidden))
        if (x < 0).any():
            raise torch.OutOfMemoryError
        return hidden

    made = []
    net = WRAPPERS[name](model_of(forward)(devices[0]), devices)
    net(torch.rand(9, 4))
    made.clear()
    gc.disable()
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            net(poisoned(devices[0]))
        net(torch.rand(9, 4))  # by now the threads have let go too
        assert [reference() for reference in made[:3]] == [None] * 3
    finally:
        gc.enable()


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, x):
        ctx.save_for_backward(x)
        return hidden.clone()

    @staticmethod
    def backward(ctx, grad):
        if (ctx.saved_tensors[0] < 0).any():
            raise Unwelcome(8, "negative")
        return grad, None


class IndexesInBackward(FailsInBackward):
    """It can be traced."""

    @staticmethod
    def backward(ctx, grad):
        return grad.gather(1, (ctx.saved_tensors[0] < 0) * 99), None


@pytest.mark.parametrize(("function", "kind"), [(FailsInBackward, Unwelcome), (IndexesInBackward, RuntimeError)])
def test_an_error_in_one_replicas_backward(devices, wrap, function, kind):
    model = model_of(lambda self, x: self.b(function.apply(self.a(x), x)))(devices[0])
    good = torch.rand(9, 4, device=devices[0])
    net, (state, grads) = wrap(model, devices), with_gradients(model, good)
    output = net(poisoned(devices[0]))
    with pytest.raises(kind) as caught:
        output.sum().backward()
    if fxdp.report(net).form != "islands":  # where the function runs once
        assert notes(caught).count("Raised in replica") == 1 and "replica 2 on vdev:2." in notes(caught)
    assert_same((model.state_dict(), model.a.weight.grad), (state, grads["a.weight"]))
    assert_next_calls_are_right(net, model, good)


def test_an_error_in_a_hook_that_forward_registers(devices, wrap_per_shard):
    def forward(self, x):
        def check(grad):
            if (x < 0).any():
                raise Unwelcome(9, "negative")
            return grad * 2

        hidden = self.a(x)
        hidden.register_hook(check)
        return self.b(hidden)

    model, good = model_of(forward)(devices[0]), torch.rand(9, 4, device=devices[0])
    net = wrap_per_shard(model, devices)
    for _ in range(2):
        output = net(poisoned(devices[0]))
        with pytest.raises(Unwelcome, match="9: negative") as caught:
            output.sum().backward()
        assert notes(caught) == "Raised in replica 2 on vdev:2."
        assert_next_calls_are_right(net, model, good)


def test_a_function_that_only_a_later_call_uses_is_blamed_too():
    model = model_of(lambda self, x: FailsInBackward.apply(self.a(x), x) if x.min() < 0 else self.a(x))("cpu")
    net = fxdp.parallelize(model, ["cpu"] * 3, capture="eager")
    net(torch.rand(9, 4)).sum().backward()
    with pytest.raises(Unwelcome) as caught:
        net(poisoned("cpu")).sum().backward()
    assert notes(caught) == "Raised in replica 2 on cpu."


def test_replicas_that_wait_at_a_batchnorm_give_up(devices):
    def forward(self, x):
        if (x < 0).any():
            raise Unwelcome(7, "negative")
        return self.norm(self.a(x))

    model = model_of(forward, norm=lambda _: nn.BatchNorm1d(4, track_running_stats=False))(devices[0])
    net = fxdp.parallelize(model, devices, capture="eager", sync_batchnorm=True)
    with pytest.raises(Unwelcome):
        net(poisoned(devices[0]))
    x = torch.rand(9, 4, device=devices[0])
    assert_same(net(x), model(x))


def test_a_model_that_calls_its_own_net_is_refused():
    nets = []
    model = model_of(lambda self, x: nets[0](x))("cpu")
    nets.append(fxdp.parallelize(model, ["cpu", "cpu"], capture="eager"))
    with pytest.raises(fxdp.FxdpError, match="calls the parallel module that is running it"):
        nets[0](torch.rand(8, 4))


def carry(self, x):
    self.calls += 1
    self.state = (out := self.a(x) + (0 if self.state is None else self.state)).detach()
    return out


def stateful(forward, device):
    return model_of(forward, state=lambda _: None, calls=lambda _: 0)(device)


def refuse(x):
    if (x < 0).any():
        raise Unwelcome(7, "negative")
    return x


@pytest.mark.parametrize("name", ["replica", "drop-in"])
@pytest.mark.parametrize(
    "forward",
    [lambda self, x: carry(self, refuse(x)), lambda self, x: carry(self, x) + refuse(x)],
    ids=["before the writes", "after the writes"],
)
def test_an_error_leaves_the_state_that_one_device_would(devices, name, forward):
    model = stateful(forward, devices[0])
    twin, net = copy.deepcopy(model), WRAPPERS[name](model, devices)
    good, bad = torch.rand(9, 4, device=devices[0]), poisoned(devices[0])
    for x in (bad, bad.cpu().flip(0).to(devices[0]), bad):
        for subject in (net, twin):
            with pytest.raises(Unwelcome):
                subject(x)
        assert_same((model.state, model.calls), (twin.state, twin.calls))
        assert_same(net(good), twin(good))


def test_writes_on_both_sides_of_an_error_are_undone_and_named(devices):
    def forward(self, x):
        self.began = True
        return carry(self, refuse(x))

    model = stateful(forward, devices[0])
    with pytest.raises(Unwelcome) as caught:
        WRAPPERS["replica"](model, devices)(poisoned(devices[0]))
    assert "undid this call's writes to state, calls, began" in notes(caught)
    assert (model.state, model.calls, hasattr(model, "began")) == (None, 0, False)


@pytest.mark.parametrize("name", ["replica", "drop-in"])
def test_ctrl_c_leaves_no_shard_in_the_model(devices, name):
    def forward(self, x):
        out = carry(self, x)
        if x.min() < 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                time.sleep(0.001)
        return out

    model, good = stateful(forward, devices[0]), torch.rand(9, 4, device=devices[0])
    twin, net = copy.deepcopy(model), WRAPPERS[name](model, devices)
    for _ in range(2):
        gc.collect()  # Python drops a KeyboardInterrupt that lands in a finalizer
        with pytest.raises(KeyboardInterrupt):
            net(poisoned(devices[0]).flip(0))
        assert_same((net(good), model.calls), (twin(good), twin.calls))


@pytest.mark.parametrize("capture", ["auto", "eager"])
def test_a_call_that_fails_fixes_no_role(devices, capture):
    model = model_of(lambda self, x, table: table.gather(1, self.a(x).argmax(1, keepdim=True)))(devices[0])
    net, (x, table) = fxdp.parallelize(model, devices, capture=capture), torch.randn(2, 9, 4).to(devices[0])
    with pytest.raises(RuntimeError):
        net(x, table[:2])
    assert_same(net(x, table), model(x, table))


def test_an_exception_that_is_frozen_keeps_its_type(devices, wrap):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def forward(self, x):
        if (x < 0).any():
            raise Frozen(3)
        return x

    with pytest.raises(Frozen) as caught:
        wrap(model_of(forward)(devices[0]), devices)(poisoned(devices[0]))
    assert ("Raised in replica 2 on vdev:2." in notes(caught)) == (wrap is not WRAPPERS["graph"])


# --- Ctrl-C and running out of memory ---


class Saboteur:
    """Raises at the start of the ``countdown``-th call of a function that is named in ``names``."""

    def __init__(self, error, names, countdown):
        self.error, self.names, self.countdown = error, names, countdown

    def __call__(self, frame, event, arg):
        if frame.f_code.co_qualname in self.names:
            self.countdown -= 1
            if not self.countdown:
                raise self.error

    def __enter__(self):
        sys.settrace(self)

    def __exit__(self, *error):
        sys.settrace(None)


PLACES = {
    "the trace": ({"GraphForm._compile"}, 1),
    "a pass": ({"pin_devices"}, 1),
    "an ungraphed replica": ({"Launch.call"}, 2),
    "a warm-up": ({"Segment._run_once"}, 2),
    "a forward capture": ({"ArrivingWeights.__getitem__"}, 6),
    "a backward capture": ({"GradientPacker._take"}, 6),
    "between two replays": ({"Segment.forward"}, 4),
    "a transfer": ({"_pass_along", "_broadcast_with_nccl"}, 3),
    "the gather": ({"Split.gather"}, 3),
    "backward": ({"_add_along", "_reduce_with_nccl"}, 2),
}


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize("place", PLACES)
def test_ctrl_c_in_the_graph_form(graph_devices, place):
    model, x = model_of(layers)(graph_devices[0]), torch.randn(8, 4, device=graph_devices[0])
    net, state = fxdp.parallelize(model, graph_devices), thread_state()
    saboteur = Saboteur(KeyboardInterrupt(), *PLACES[place])
    with pytest.raises(KeyboardInterrupt), torch.autograd.set_multithreading_enabled(False), saboteur:
        for _ in range(4):
            net(x).sum().backward()
    assert thread_state() == state
    replays = fxdp.report(net).graph_replays
    assert_next_calls_are_right(net, model, x)
    assert fxdp.report(net).graph_replays > replays


@pytest.mark.parametrize("presses", [1, 2])
def test_the_first_ctrl_c_waits_for_the_capture_and_the_second_does_not(graph_devices, monkeypatch, presses):
    model, x = model_of(layers)(graph_devices[0]), torch.randn(8, 4, device=graph_devices[0])
    net = fxdp.parallelize(model, graph_devices)
    net(x)
    monkeypatch.setattr(interrupts, "LONGEST_WAIT_SECONDS", 600)

    def press(*args):
        monkeypatch.setattr(segment.Segment, "_run_once", warm_up)
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        warm_up(*args)

    warm_up = segment.Segment._run_once
    monkeypatch.setattr(segment.Segment, "_run_once", press)
    with pytest.raises(KeyboardInterrupt):
        net(x)
    assert (fxdp.report(net).graph_bytes > 0) == (presses == 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_next_calls_are_right(net, model, x)


def test_ctrl_c_is_not_held_for_long(monkeypatch):
    monkeypatch.setattr(interrupts, "LONGEST_WAIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), interrupts.deferred_interrupt():
        signal.raise_signal(signal.SIGINT)
        while True:
            time.sleep(0.001)


def test_running_out_of_memory_releases_the_graphs(graph_devices, monkeypatch):
    model, x = model_of(layers)(graph_devices[0]), torch.randn(8, 4, device=graph_devices[0])
    net = fxdp.parallelize(model, graph_devices)
    assert_next_calls_are_right(net, model, x)
    before = copy.deepcopy(gradients(model))
    with pytest.raises(torch.OutOfMemoryError) as caught, Saboteur(torch.OutOfMemoryError(), {"Launch.call"}, 2):
        net(torch.randn(10, 4))
    assert "Raised in replica 1" in notes(caught) and "lower max_graph_bytes" in notes(caught)
    assert fxdp.report(net).graph_bytes == 0
    assert_same(gradients(model), before)
    assert_next_calls_are_right(net, model, x)
    assert fxdp.report(net).graph_bytes > 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_really_running_out_of_memory(graph_devices, capture):
    model = model_of(lambda self, x, width: self.b(self.a(x)[:, :, None].repeat(1, 1, width).mean(2)))(graph_devices[0])
    net, x = fxdp.parallelize(model, graph_devices, capture=capture), torch.randn(8, 4, device=graph_devices[0])
    assert_next_calls_are_right(net, model, x, 2)
    with pytest.raises(torch.OutOfMemoryError):
        net(x, 2**34)
    assert_next_calls_are_right(net, model, x, 2)


@pytest.mark.parametrize("owner, name", [(segment.Segment, "capture_backward"), (replay.Replay, "_capture")])
def test_a_capture_that_fails_half_way_updates_buffers_once(graph_devices, monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    def second_fails(*args):
        original(*args)
        calls.append(name)
        if len(calls) == 2:
            raise RuntimeError("capture failed")

    monkeypatch.setattr(owner, name, second_fails)
    model = model_of(lambda self, x: self.b(self.norm(self.a(x))), norm=lambda _: nn.BatchNorm1d(4))(graph_devices[0])
    twin, x = copy.deepcopy(model), torch.randn(8, 4, device=graph_devices[0])
    net = fxdp.parallelize(model, graph_devices, sync_batchnorm=False)
    with pytest.warns(fxdp.FxdpWarning, match="capture failed"):
        for _ in range(3):
            net(x).sum().backward()
            twin(x[:4])
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["replica", "drop-in", "parallel_apply"])
def test_ctrl_c_stops_the_replicas(devices, name):
    def forward(self, x):
        if x.min() < 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                time.sleep(0.001)
        return layers(self, x)

    model, earlier = model_of(forward)(devices[0]), set(threading.enumerate())
    net = WRAPPERS[name](model, devices) if name in WRAPPERS else lambda x: fxdp.data_parallel(model, x)
    gc.collect()  # Python drops a KeyboardInterrupt that lands in the finalizer of an earlier test's net
    with pytest.raises(KeyboardInterrupt):
        net(poisoned(devices[0]).flip(0))
    assert set(threading.enumerate()) <= earlier
    assert_next_calls_are_right(net, model, torch.rand(9, 4, device=devices[0]))


def test_the_interpreter_exits_though_a_replica_is_blocked():
    script = """
import os, signal, threading, torch, fxdp

class Blocked(torch.nn.Module):
    def forward(self, x):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
fxdp.parallelize(Blocked(), ["cpu", "cpu"], capture="eager")(torch.ones(4))
"""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env, timeout=120)
    assert done.returncode == -signal.SIGINT and done.stderr.endswith("KeyboardInterrupt\n")
