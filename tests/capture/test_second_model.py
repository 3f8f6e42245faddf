"""A second model of the same architecture reuses the first one's traces, and any other model gets its own."""

import collections
import copy
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.capture import known_failures, traces
from fxdp.capture.observer import TraceObserver
from fxdp.capture.traces import CACHE
from fxdp.forms.graph.executable import GraphForm
from fxdp.forms.graph.per_shard import ShardForm
from tests.support.parity import assert_same, assert_work_is_shared, backward_from, gradients


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.config, self.activation = types.SimpleNamespace(scale=2.0, repeats=1, negates=False), torch.tanh
        self.register_buffer("count", torch.zeros(4))
        self.register_buffer("offset", torch.zeros(4))

    def forward(self, x):
        self.count.add_(1)
        for _ in range(self.config.repeats):
            x = self.activation(self.a(x)) * self.config.scale + self.offset
        return self.b(self.norm(-x if self.config.negates else x))


class Doubling(Net):
    def forward(self, x):
        return 2 * super().forward(x)


class Branching(Net):
    def forward(self, x):
        return self.b(self.a(x) if self.config.negates or x.sum() > -1e9 else x)


@pytest.fixture
def compiled(monkeypatch):
    """Has an entry for each graph that the passes have got."""
    graphs = []
    for form in (GraphForm, ShardForm):
        monkeypatch.setattr(form, "_compile", lambda *args, own=form._compile: graphs.append(1) or own(*args))
    return graphs


def train(devices, change=None, kind=Net, wrap=fxdp.parallelize, seed=0, steps=2, **options):
    """Compare a new net with one device, and return it."""

    def build():
        torch.manual_seed(seed)
        model = kind().to(devices[0])
        if change:
            change(model)
        return model

    model, twin = build(), build()
    net = wrap(model, devices, **options)
    for _ in range(steps):
        x, found = torch.randn(8, 4).to(devices[0], model.a.weight.dtype), []
        for subject, module in ((twin, twin), (net, model)):
            virtual.products.clear()
            backward_from(result := subject(x))
            found.append((result, gradients(module), dict(module.state_dict())))
        assert_same(*found)
    return net


def scaled_by(factor):
    return lambda x: torch.tanh(x) * factor


def with_globals(**names):
    return types.FunctionType((lambda x: x * FACTOR).__code__, {"__builtins__": __builtins__, **names})  # noqa: F821


def with_hooks(model, prepend):
    model.a.register_forward_hook(lambda _, args, out: out * 2)
    model.a.register_forward_hook(lambda _, args, out: out + 1, prepend=prepend)


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(getattr(model, owner) if owner else model, name, value)


def pooling_by(function):
    return setting("activation", lambda x: function(x[:, None], 1)[:, 0].expand(-1, 4))


def tied(model):
    model.b.weight = model.a.weight


def sharing_memory(model):
    model.offset = model.count.view(4)


def patched(model):
    model.a.forward = types.MethodType(lambda self, x: 3 * F.linear(x, self.weight), model.a)


def bound_to_another(model):
    model.a.forward = types.MethodType(lambda self, x: 3 * F.linear(x, self.weight), model.b)


DIFFERENCES = {
    "a float": setting("config.scale", 3.0),
    "a count": setting("config.repeats", 2),
    "a flag": setting("config.negates", True),
    "the mode": lambda model: model.norm.eval(),
    "requires_grad": lambda model: model.a.requires_grad_(False),
    "tied weights": tied,
    "shared memory": sharing_memory,
    "hooks": functools.partial(with_hooks, prepend=False),
    "their order": functools.partial(with_hooks, prepend=True),
    "a subclass": setting("__class__", Doubling),
    "a closure": setting("activation", scaled_by(2)),
    "what it holds": setting("activation", scaled_by(3)),
    "a function with globals": setting("activation", with_globals(FACTOR=1.0)),
    "other globals": setting("activation", with_globals(FACTOR=2.0)),
    "a function of torch": pooling_by(F.max_pool1d),
    "another with the same code": pooling_by(F.adaptive_max_pool1d),
    "a patched forward": patched,
    "what it is bound to": bound_to_another,
    "the dtype": lambda model: model.double(),
}


def test_the_guard_on_a_functions_globals_does_not_print_them(devices):
    class Dataset:
        def __repr__(self):
            printed.append(self)
            return "a large dataset"

    printed = []
    train(devices[:2], setting("activation", with_globals(FACTOR=1.0, data=Dataset())), steps=1)
    assert not printed


def test_a_trace_of_tied_weights_does_not_serve_untied_ones(devices, compiled):
    for change in (tied, None):
        train(devices[:2], change, steps=1)
    assert len(compiled) == 2


@pytest.mark.parametrize("first_lives", [True, False])
def test_it_is_not_compiled_again_and_has_its_own_weights_and_counts(devices, compiled, first_lives):
    first = train(devices, steps=3)
    first = first if first_lives else None
    second = train(devices, seed=1)
    assert len(compiled) == 1
    assert_work_is_shared(devices, needed=10**6)
    assert (fxdp.report(second).traces, fxdp.report(second).calls) == (1, {"graph": 2})
    if first_lives:
        assert fxdp.report(first).calls == {"graph": 3} and fxdp.report(first).rows == fxdp.report(second).rows


def test_islands(devices, compiled):
    train(devices, kind=Branching)
    count = len(compiled)
    assert fxdp.report(train(devices, kind=Branching, seed=1)).form == "islands" and 0 < count == len(compiled)


def test_a_failure_is_taken_over_unless_its_cause_is_gone(devices, monkeypatch):
    begun, start = [], TraceObserver.start
    monkeypatch.setattr(TraceObserver, "start", lambda self: begun.append(1) or start(self))
    monkeypatch.setattr(known_failures, "_FEWEST_VALUES", 0)
    first, count = train(devices[:2], kind=Branching), len(begun)
    second = train(devices[:2], kind=Branching)
    assert len(begun) == count and fxdp.report(second).reason == fxdp.report(first).reason
    assert fxdp.report(train(devices[:2], setting("config.negates", True), Branching)).form == "graph"
    monkeypatch.setattr(Branching, "forward", Net.forward)
    assert fxdp.report(train(devices[:2], kind=Branching)).form == "graph"


def test_an_island_that_gets_a_list_of_samples_is_opened_without_a_trace(devices, compiled):
    class Head(nn.Sequential):
        def forward(self, x, boxes):
            return self[0](x) * torch.stack([own.sum() for own in boxes])[:, None]

    class Detector(Net):
        def forward(self, x):
            return self.b(x, [x[row, : 1 + row % 2] for row in range(len(x))] if x.sum() > -1e9 else None)

    report = fxdp.report(train(devices, lambda model: setattr(model, "b", Head(model.a)), Detector))
    assert (report.form, report.spread, len(compiled)) == ("islands", 1, 1)


def test_a_pipeline(devices, compiled):
    for _ in range(2):
        twin, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
        net = fxdp.parallelize(copy.deepcopy(twin), devices[:2], pipeline=True, microbatches=2)
        assert_same(net(x.to(devices[0])).cpu(), twin(x))
    assert len(compiled) == 1 and fxdp.report(net).form == "pipeline"


def test_the_drop_in(devices, compiled):
    for _ in range(2):
        model, x = nn.Linear(4, 4).to(devices[0]), torch.randn(6, 4).to(devices[0])
        assert_same(fxdp.DataParallel(model, devices)(x), model(x))
    assert len(compiled) == 1


def test_each_net_has_its_own_cuda_graphs(graph_devices, compiled):
    first = train(graph_devices, steps=3)
    replays, second = fxdp.report(first).graph_replays, train(graph_devices, seed=1, steps=3)
    assert len(compiled) == 1 and 0 < replays == fxdp.report(first).graph_replays == fxdp.report(second).graph_replays


def test_a_model_that_differs_gets_its_own_trace(devices, compiled):
    """They all share the cache, so each is also tried on the traces of all before it."""
    for name, change in {"the plain one": None, **DIFFERENCES}.items():
        compiled.clear()
        form = fxdp.report(train(devices[:2], change, steps=1)).form
        assert (form, len(compiled)) == ("graph", 1), name


def test_other_devices_or_options_get_their_own_trace(devices, compiled):
    for used, options in ((devices, {}), (devices[:2], {}), (devices, {"shares": [2, 1, 1]})):
        train(used, steps=1, **options)
    assert len(compiled) == 3


def test_a_method_that_is_replaced_in_between(devices, compiled, monkeypatch):
    train(devices, steps=1)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight))
    train(devices, steps=1)
    assert len(compiled) == 2


def test_an_edit_of_one_model_does_not_reach_the_other(devices):
    nets, x = [train(devices, steps=1), train(devices, seed=1, steps=1)], torch.randn(8, 4).to(devices[0])
    nets[1].module.config.negates = True
    for net in nets * 2:
        assert_same(net(x), net.module(x))


def with_a_cache(model):
    """The trace has to hold this function, and through it the model."""
    repeats = functools.lru_cache(lambda: model.config.repeats)
    model.activation = lambda x: x * repeats()


@pytest.mark.parametrize("change", [None, with_a_cache])
def test_neither_the_cache_nor_another_net_keeps_a_model_alive(devices, change):
    other, net = train(devices, steps=1), train(devices, steps=1)
    if change:
        change(net.module)
    net(torch.randn(8, 4).to(devices[0])).sum().backward()
    watched = [weakref.ref(own) for own in (*net.module.modules(), net.module.b.weight.untyped_storage())]
    del net
    gc.collect()
    assert not any(reference() for reference in watched)
    x = torch.randn(8, 4).to(devices[0])
    assert_same(other(x), other.module(x))


@pytest.mark.parametrize("limit", [{"_MOST_CACHED": 1}, {"_MOST_CACHED_NODES": 8}])
def test_the_cache_drops_the_oldest_traces(devices, compiled, monkeypatch, limit):
    monkeypatch.setattr(traces, *limit.popitem())
    for width in (2, 3, 3, 2):
        fxdp.parallelize(nn.Linear(4, width), devices)(torch.randn(6, 4).to(devices[0]))
    assert len(CACHE) == 1 and len(compiled) == 3


class Ordered(Net):
    def __init__(self):
        super().__init__()
        self.table = collections.OrderedDict(first=1.0, second=2.0)

    def forward(self, x):
        return super().forward(x) * next(iter(self.table.values()))


def test_an_ordered_dict_is_reused_only_in_the_same_order(devices, compiled):
    for change, count in ((None, 1), (None, 1), (lambda model: model.table.move_to_end("first"), 2)):
        train(devices[:2], change, Ordered, steps=1)
        assert len(compiled) == count
