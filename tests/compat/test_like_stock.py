"""Wherever ``nn.DataParallel`` runs, the drop-ins give its result or one device's: hooks, records and batches."""

import collections
import functools
import gc
import random
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fxdp
from fxdp.forms.replica import launch
from tests.support.parity import assert_same, backward_from, gradients, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore:.*scalar", "ignore:.*weight_norm")


class OwnReplicate(fxdp.DataParallel):
    def replicate(self, module, device_ids):
        return super().replicate(module, device_ids)


def functional(model):
    return lambda *args, **kwargs: fxdp.data_parallel(model, args, module_kwargs=kwargs)


DROP_INS = pytest.mark.parametrize("wrap", [fxdp.DataParallel, OwnReplicate, functional])
NEEDS_TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
ONE_AT_A_TIME = threading.RLock()  # so that stock's own threads lose no update


@pytest.fixture
def side_by_side(monkeypatch):
    """Virtual devices share a generator, and so would always take turns. GPUs do not."""
    monkeypatch.setattr(launch, "generator_of", lambda device: device)


def train(wrap, build, device, observe, rows=(6, 6, 7, 2, 8), arguments=lambda x: (x,)):
    torch.manual_seed(0)
    model = build(device)
    net, steps = wrap(model), []
    for count in rows:
        model.zero_grad()
        output = net(*arguments(torch.randn(count, 4).to(device)))
        backward_from(output)
        steps.append((output, gradients(model), observe(model)))
    return steps


def assert_as_under_stock(wrap, build, device, observe=lambda model: None, **options):
    assert_same(*(train(kind, build, device, observe, **options) for kind in (wrap, nn.DataParallel)))


def rounded(values):
    return sorted(round(float(value), 3) for value in values)


# --- Hooks that are objects ---

REPARAMETRIZATIONS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "prune twice": lambda layer: [prune.l1_unstructured(layer, "weight", 3) for _ in range(2)],
}


@DROP_INS
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_a_hook_that_is_an_object(devices, side_by_side, wrap, name):
    def build(device):
        model = model_of(layers)(device)
        REPARAMETRIZATIONS[name](model.a)
        return model

    # Stock's replicas read the first one's power iteration while it writes it, so the reference is one device.
    assert_same(*(train(kind, build, devices[0], lambda model: None) for kind in (wrap, lambda model: model)))


# --- What replicas write ---


class Meter:
    def __init__(self, **others):
        vars(self).update(others, total=0.0, count=0, mean=0.0)

    def update(self, values):
        with ONE_AT_A_TIME:
            self.total += values.sum().item()
            self.count += len(values)
            self.mean = self.total / self.count

    def __call__(self, layer, args, output):
        self.update(output)

    def read(self):
        return torch.tensor([self.total, self.count, self.mean])


class SlottedMeter:
    __slots__ = ("count",)


def slotted(model):
    (meter := SlottedMeter()).count = 0
    return meter


def count_signs(counts, out):
    for sign in out[:, 0].sign().tolist():
        counts[sign] = counts.get(sign, 0) + 1


def add_rows(table, out):
    table["rows"] += len(out)


def add_in_place(total, out):
    total += out.detach().sum(0).cpu().to(total.device)


def ones(model):
    return torch.ones(3, device=model.a.bias.device)


# How to make a record, write an output to it, and read it in an order that does not depend on the threads'.
RECORDS = {
    "list": (lambda m: [], lambda r, out: r.extend(out[:, 0].tolist()), rounded),
    "list of rows": (lambda m: [], lambda r, out: r.extend(out.detach()), lambda r: rounded(t.sum() for t in r)),
    "list of shards": (
        lambda m: [],
        lambda r, out: r.append(out.detach()),
        lambda r: sorted((str(t.device), len(t)) for t in r),
    ),
    "list after a tensor": (lambda m: [ones(m)], lambda r, out: r.append(len(out)), lambda r: sorted(r[1:])),
    "deque": (lambda m: collections.deque(maxlen=99), lambda r, out: r.append(len(out)), sorted),
    "set": (lambda m: set(), lambda r, out: r.update(out[:, 0].tolist()), rounded),
    "counts": (lambda m: {}, count_signs, dict),
    "Counter": (lambda m: collections.Counter(), lambda r, out: r.update([len(out)]), dict),
    "dict of lists": (
        lambda m: {},
        lambda r, out: r.setdefault("seen", []).extend(out[:, 0].tolist()),
        lambda r: rounded(r["seen"]),
    ),
    "dict with a tensor": (lambda m: {"scale": ones(m), "rows": 0}, add_rows, lambda r: r["rows"]),
    "meter": (lambda m: Meter(), Meter.update, Meter.read),
    "meter with a blank": (lambda m: Meter(name=None), Meter.update, Meter.read),
    "meter that knows the model": (lambda m: Meter(model=m), Meter.update, lambda r: r.read()[:2]),
    "slots": (slotted, lambda r, out: setattr(r, "count", r.count + len(out)), lambda r: r.count),
    "tensor on the host": (lambda m: torch.zeros(3), add_in_place, torch.clone),
}


def recording(make, write):
    def forward(self, x):
        out = layers(self, x)
        with ONE_AT_A_TIME:
            write(self.record, out)
        return out

    return model_of(forward, record=make)


@DROP_INS
@pytest.mark.parametrize("name", RECORDS)
def test_every_replicas_writes_are_kept(devices, side_by_side, wrap, name):
    make, write, read = RECORDS[name]
    assert_as_under_stock(wrap, recording(make, write), devices[0], lambda model: read(model.record))


def test_writes_in_place_to_a_tensor_in_a_plain_attribute(devices, side_by_side):
    build = recording(ones, add_in_place)
    assert_as_under_stock(fxdp.DataParallel, build, devices[0], lambda model: model.record.clone())


def test_a_running_total_that_is_a_tensor(devices, side_by_side):
    def add(table, out):
        table["total"] = table["total"] + out.detach().sum((0, 1)).expand(5).to(table["total"].device)

    build = recording(lambda model: {"total": torch.zeros(5, device=devices[0])}, add)
    assert_as_under_stock(fxdp.DataParallel, build, devices[0], lambda model: model.record["total"])


def test_records_are_in_the_order_of_the_batch(devices, side_by_side):
    model, x = recording(*RECORDS["list"][:2])(devices[0]), torch.randn(6, 4)
    net = fxdp.DataParallel(model)
    outputs = [net(x)[:, 0].tolist() for _ in range(3)]
    assert model.record == [value for output in outputs for value in output]


@pytest.mark.parametrize("name", ["list", "list after a tensor", "dict with a tensor", "meter"])
def test_writes_that_begin_in_a_later_call(devices, side_by_side, name):
    make, write, read = RECORDS[name]
    build = recording(make, lambda record, out: len(out) > 2 and write(record, out))
    assert_as_under_stock(fxdp.DataParallel, build, devices[0], lambda model: read(model.record), rows=(6, 6, 9, 9))


@DROP_INS
def test_what_a_gradient_hook_records(devices, wrap):
    def forward(self, x):
        out = layers(self, x)
        out.register_hook(self.grads.append)
        return out

    build = model_of(forward, grads=lambda _: [])
    assert_as_under_stock(wrap, build, devices[0], lambda model: rounded(grad.sum() for grad in model.grads))


def test_replicas_take_turns_at_a_stack_that_forward_empties_again(devices, side_by_side):
    def forward(self, x):
        self.stack.append(self.a(x))
        depths.append(len(self.stack))
        for _ in range(20):
            x = x.tanh()
        return self.b(self.stack.pop() + x)

    depths = []
    build = model_of(lambda self, x: forward(self, x) if x.sum() < 1e9 else x, stack=lambda _: [])
    assert_same(*(train(kind, build, devices[0], lambda m: m.stack[:]) for kind in (fxdp.DataParallel, lambda m: m)))
    assert set(depths) == {1}


def test_a_tensor_that_each_replica_keeps_in_a_dict_is_its_own(devices, side_by_side):
    def forward(self, x):
        self.state["h"] = (out := self.a(x) + self.state.get("h", 0)).detach()
        return out

    build, observe = model_of(forward, state=lambda _: {}), lambda model: model.state["h"]
    assert_same(*(train(kind, build, devices[0], observe, (7,) * 3) for kind in (fxdp.DataParallel, lambda m: m)))


def test_a_model_that_only_reads_its_objects_runs_side_by_side(devices, side_by_side, monkeypatch):
    given, turns = [], launch.Turns
    monkeypatch.setattr(launch, "Turns", lambda groups, **named: given.append(len(set(groups))) or turns(groups))
    build = model_of(lambda self, x: layers(self, x) * self.sizes[0] if x.sum() < 1e9 else x, sizes=lambda _: [2])
    train(fxdp.DataParallel, build, devices[0], lambda model: None, rows=(6,) * 3)
    assert given == [1, 3, 3]


def test_replicas_that_write_can_still_wait_for_each_other(devices):
    barrier = threading.Barrier(3, timeout=20)
    build = recording(lambda _: [], lambda record, out: record.append(len(out)))
    model = build(devices[0])
    model.a.register_forward_hook(lambda *args: (barrier.wait(), None)[1])
    fxdp.DataParallel(model)(torch.randn(7, 4))
    assert sorted(model.record) == [1, 3, 3]


# --- Synchronized BatchNorm through an overridden replicate ---


class Exchange:
    """The replicas post their sums here, and the first calls back into the layer that made it."""

    def __init__(self, callback):
        self.callback, self.sums = callback, {}

    def share(self, index, sums):
        self.sums[index] = sums
        self.barrier.wait()
        if index == 0:
            self.result = self.callback([self.sums[i].to(sums.device) for i in range(self.barrier.parties)])
        self.barrier.wait()
        return self.result.to(sums.device)


class SharedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4))
        self.exchange = Exchange(self.combine)

    def combine(self, sums):
        mean = torch.stack(sums).mean(0)
        self.running_mean = 0.9 * self.running_mean + 0.1 * mean.detach()
        return mean

    def forward(self, x):
        return x - self.first_exchange.share(self.index, x.mean(0))


@pytest.mark.parametrize("has_grad", [True, False])
def test_a_callback_that_is_bound_to_the_original_layer_updates_it(devices, has_grad):
    def with_callback(kind):
        def replicate(self, module, device_ids):
            replicas = kind.replicate(self, module, device_ids)
            replicas[0].norm.exchange.barrier = threading.Barrier(len(replicas), timeout=20)
            for index, replica in enumerate(replicas):
                replica.norm.index, replica.norm.first_exchange = index, replicas[0].norm.exchange
            return replicas

        return type("WithCallback", (kind,), {"replicate": replicate})

    build = model_of(lambda self, x: self.b(self.norm(self.a(x))), norm=lambda _: SharedMean())
    with torch.set_grad_enabled(has_grad):
        ours, stock = (
            train(with_callback(kind), build, devices[0], lambda model: model.norm.running_mean, rows=(6, 6, 9))
            for kind in (fxdp.DataParallel, nn.DataParallel)
        )
    assert_same(ours, stock)
    assert ours[-1][2].abs().sum() > 0


# --- Batches that cannot be split ---


class Graphs:
    """Like PyTorch Geometric's batch: callable, with its tensors in a nested store."""

    def __init__(self, x):
        self.store = types.SimpleNamespace(mapping={"x": x})

    def __call__(self):
        return self.store.mapping

    x = property(lambda self: self.store.mapping["x"])


@DROP_INS
@pytest.mark.parametrize("pack", [lambda x: types.SimpleNamespace(x=x), Graphs])
@pytest.mark.parametrize("others", [lambda x: (), lambda x: (2, x.sum()), lambda x: (x[:, 0],)])
def test_a_batch_inside_a_plain_object_gives_one_devices_result(devices, wrap, pack, others):
    build = model_of(lambda self, batch, *others: layers(self, batch.x))
    options = {"arguments": lambda x: (pack(x), *others(x)), "rows": (6, 6, 7)}
    with pytest.warns(fxdp.FxdpWarning, match="The batch is inside a .*, which fxdp cannot split"):
        actual = train(wrap, build, devices[0], lambda model: None, **options)
    assert_same(actual, train(lambda model: model, build, devices[0], lambda model: None, **options))


@NEEDS_TORCHSCRIPT
def test_a_batch_of_pytorch_geometric(devices):
    data = pytest.importorskip("torch_geometric.data")
    batch = data.Batch.from_data_list([data.Data(x=torch.randn(2, 4)) for _ in range(6)]).to(devices[0])
    model = model_of(lambda self, batch, labels=None: layers(self, batch.x))(devices[0])
    for others in ((), (torch.zeros(6),)):
        with pytest.warns(fxdp.FxdpWarning, match="cannot split"):
            assert_same(fxdp.DataParallel(model)(batch, *others), model(batch))


def test_an_object_beside_the_batch_does_not_keep_it_from_being_split(devices):
    build = model_of(lambda self, x, kept: layers(self, x - x.mean(0)) + kept.x.to(x.device).sum())
    assert_as_under_stock(fxdp.DataParallel, build, devices[0], arguments=lambda x: (x, Graphs(x)))


# --- Errors, TorchScript and garbage ---


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_a_lazy_module_raises_what_stock_does(devices, kind):
    with pytest.raises(kind, match="Attempted to use an uninitialized parameter: weight"):
        fxdp.DataParallel(nn.LazyLinear(3))(torch.randn(6, 4))


def test_a_lazy_module_on_one_device_is_set_up(devices):
    assert fxdp.DataParallel(nn.LazyLinear(3), [0])(torch.randn(6, 4)).shape == (6, 3)
    assert fxdp.data_parallel(nn.LazyLinear(3).to(devices[0]), torch.randn(6, 4), [0]).shape == (6, 3)


@NEEDS_TORCHSCRIPT
@DROP_INS
def test_a_torchscript_layer(devices, wrap):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        build = model_of(layers, a=lambda model: torch.jit.script(model.a))
        assert_as_under_stock(wrap, build, devices[0], rows=(6, 7))


@DROP_INS
@pytest.mark.parametrize("form", ["graph", "replica"])
def test_a_warm_call_leaves_no_reference_cycles(devices, wrap, form):
    build = model_of(layers) if form == "graph" else recording(*RECORDS["meter"][:2])
    net, x = wrap(build(devices[0])), torch.randn(6, 4)
    for _ in range(3):
        net(x).sum().backward()
    while gc.collect():  # the nets of earlier tests go in stages
        pass
    gc.disable()
    try:
        net(x).sum().backward()
        assert gc.collect() == 0
    finally:
        gc.enable()


# --- Random mixes ---


def closure_hook(layer):
    rows = []
    layer.register_forward_hook(lambda layer, args, out: rows.append(len(out)))
    return lambda: sorted(rows)


def object_hook(layer):
    layer.register_forward_hook(meter := Meter())
    return meter.read


def method_hook(layer):
    layer.register_forward_hook((meter := Meter(layer=layer)).__call__)
    return lambda: meter.read()[:2]


def partial_hook(layer):
    layer.register_forward_pre_hook(functools.partial(lambda scale, layer, args: args[0] * scale, 1.5))


def backward_hook(layer):
    sums = []
    layer.register_full_backward_hook(lambda layer, into, out: sums.append(out[0].sum().item()))
    return lambda: torch.tensor(sorted(sums))


HOOKS = [closure_hook, object_hook, method_hook, partial_hook, backward_hook]
Pair = collections.namedtuple("Pair", "x scale")
# How to pass a batch, and how forward finds it again.
ARGUMENTS = [
    (lambda x: (x,), lambda x: x),
    (lambda x: (x, 2, None, "text"), lambda x, scale, *others: x * scale),
    (lambda x: ({"x": x, "unused": []},), lambda batch: batch["x"]),
    (lambda x: ([x, (x * 2,)],), lambda batch: batch[0] + batch[1][0]),
    (lambda x: (Pair(x, 3),), lambda pair: pair.x * pair.scale),
    (lambda x: (x, types.SimpleNamespace(scale=0.5)), lambda x, settings: x * settings.scale),
]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("seed", range(30))
def test_random_mixes_of_hooks_records_and_arguments(devices, side_by_side, seed):
    generator = random.Random(seed)
    records = [RECORDS[name] for name in generator.sample(sorted(RECORDS), generator.randrange(4))]
    hooks = [(hook, generator.choice("ab")) for hook in generator.sample(HOOKS, generator.randrange(4))]
    change = generator.choice([None, "weight_norm", "prune"])
    pack, unpack = generator.choice(ARGUMENTS)
    readers = {}

    def forward(self, *args):
        out = layers(self, unpack(*args))
        with ONE_AT_A_TIME:
            for (_, write, _), record in zip(records, self.records, strict=True):
                write(record, out)
        return out

    def build(device):
        model = model_of(forward, records=lambda model: [make(model) for make, _, _ in records])(device)
        if change:
            REPARAMETRIZATIONS[change](model.b)
        readers[model] = [hook(getattr(model, name)) for hook, name in hooks]
        return model

    def observe(model):
        written = [read(record) for (_, _, read), record in zip(records, model.records, strict=True)]
        return written, [read() for read in readers[model] if read]

    wrap = generator.choice([fxdp.DataParallel, fxdp.DataParallel, OwnReplicate, functional])
    rows = [generator.randrange(1, 10) for _ in range(4)]
    assert_as_under_stock(wrap, build, devices[0], observe, rows=rows, arguments=pack)
