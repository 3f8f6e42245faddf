"""`fxdp.DataParallel` beside ``nn.DataParallel``: the same conventions, and none of its faults."""

import copy
import dataclasses
import random
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from tests.support.parity import (
    assert_same,
    assert_work_is_shared,
    backward_from,
    features,
    gradients,
    layers,
    model_of,
    moved,
    saved_and_loaded,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*scalar")


def assert_like_stock(build, devices, inputs=features, rows=(6, 6, 8, 7, 5, 3, 2), form="graph", **options):
    """Train beside stock. ``form`` is that of the first call."""
    nets = []
    for kind in (nn.DataParallel, fxdp.DataParallel):
        torch.manual_seed(0)
        nets.append(kind(build(devices[0]), [device.index for device in devices], **options))
    for number, count in enumerate(rows):
        given, found = inputs(count), []
        for net in nets:
            own = moved(given, devices[0])
            net.zero_grad()
            virtual.products.clear()
            output = net(*own) if isinstance(own, tuple) else net(**own)
            backward_from(output)
            found.append((output, list(gradients(net).values()), list(net.buffers()), dict(virtual.products)))
        assert_same(found[1], found[0], where=f"step {number}")
        assert number or fxdp.report(nets[1]).form == form, fxdp.report(nets[1]).reason
    return nets[1]


def centred(self, x):
    return layers(self, x - x.mean(0)) / x.shape[0]


def untraceable(self, x):
    return centred(self, x) if x.sum() < 1e9 else x


@pytest.mark.parametrize(
    "forward",
    [
        layers,
        centred,
        lambda self, x: layers(self, x).sum(),
        lambda self, x: layers(self, x).softmax(0) + torch.arange(x.shape[0], device=x.device)[:, None],
        lambda self, x: layers(self, x) * (2 if x.shape[0] > 2 else 3),
        lambda self, x: torch.stack([layers(self, row) for row in x]),
        lambda self, x: layers(self, x).squeeze().reshape(-1),
        lambda self, x: self.b(checkpoint(self.a, x, use_reentrant=False).relu_()),
        lambda self, x: {"out": layers(self, x), "none": None, "parts": (layers(self, x).mean(), [x, self.b.bias])},
    ],
    ids=["layers", "statistics", "scalar", "mixing", "branch on rows", "loop", "squeeze", "checkpoint", "structure"],
)
def test_each_replica_sees_one_chunk(devices, forward):
    assert_like_stock(model_of(forward), devices)


def test_a_model_that_cannot_be_traced_means_the_same_and_does_not_warn(devices):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_like_stock(model_of(untraceable), devices, form="replica")


def test_uneven_chunks_share_one_trace(devices):
    net = assert_like_stock(model_of(centred), devices, rows=(9, 8, 11))
    assert (fxdp.report(net).form, fxdp.report(net).traces) == ("graph", 1)


def test_a_size_that_equals_the_first_chunks_by_chance(devices):
    def forward(self, x):
        return layers(self, x) * (2 if x.shape[0] == x.shape[1] else 3)

    assert_like_stock(model_of(forward), devices, lambda rows: (torch.randn(6, rows, 4),), rows=(5, 7))
    assert_like_stock(model_of(forward), devices, lambda n: (torch.randn(11, n, 4),), rows=(5, 7, 4))


def test_batchnorm_keeps_the_first_replicas_statistics(devices):
    build = model_of(lambda self, x: self.b(self.norm(self.a(x))), norm=lambda _: nn.BatchNorm1d(4))
    assert_like_stock(build, devices, rows=(9, 8, 6))


def test_only_the_first_replicas_buffer_updates_persist(devices):
    def forward(self, x):
        self.total.add_(x.sum(0))
        return layers(self, x + self.total)

    def build(device):
        model = model_of(forward)(device)
        model.register_buffer("total", torch.zeros(4, device=device))
        return model

    assert_like_stock(build, devices, form="replica")


def test_tied_weights_dim_and_output_device(devices):
    def build(device):
        model = model_of(lambda self, x: layers(self, self.tied(x)), tied=lambda _: nn.Linear(4, 4))(device)
        model.tied.weight = model.a.weight
        return model

    assert_like_stock(build, devices, lambda rows: (torch.randn(2, rows, 4),), dim=1, output_device=2)


def test_keywords_and_one_value_per_device(devices):
    def forward(self, x, target, count, scale):
        return F.cross_entropy(layers(self, x), target, reduction="sum") * scale / count.sum()

    def inputs(rows):
        return {"x": torch.randn(rows, 4), "target": torch.randint(3, (rows,)), "count": torch.ones(3, 1), "scale": 2}

    assert_like_stock(model_of(forward), devices, inputs, rows=(6, 8, 3))


def test_inputs_on_the_cpu_get_gradients(devices):
    model, x = model_of(centred)(devices[0]), torch.randn(7, 4, requires_grad=True)
    grads = [torch.autograd.grad(kind(model)(x).square().sum(), x) for kind in (fxdp.DataParallel, nn.DataParallel)]
    assert_same(*grads)


def test_an_input_with_a_history_is_traced_when_warnings_are_errors(devices):
    net, x = fxdp.DataParallel(model_of(layers)(devices[0])), torch.randn(6, 4, requires_grad=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        net(x * 2)
    assert fxdp.report(net).form == "graph"


def test_calls_without_tensors(devices):
    build = model_of(lambda self, scale=1: layers(self, self.a.weight) * scale)
    assert_like_stock(build, devices, lambda _: (), rows=(1,), form="replica")
    assert_like_stock(build, devices, lambda _: (2,), rows=(1,), form="replica")


def test_one_device_moves_the_module_and_does_not_gather(devices):
    net = fxdp.DataParallel(model_of(lambda self, x: layers(self, x).sum())("cpu"), [1], output_device=2)
    out = net(torch.randn(5, 4))
    assert (out.shape, out.device, net.module.a.weight.device) == ((), devices[1], devices[1])


def test_attributes_and_keys(devices):
    model = model_of(layers)(devices[1])
    ours, stock = (kind(model, [devices[1], 2]) for kind in (fxdp.DataParallel, nn.DataParallel))
    ours(torch.randn(4, 4))
    assert isinstance(ours, nn.DataParallel)
    assert fxdp.DataParallel[nn.Linear](model).device_ids == nn.DataParallel(model).device_ids
    for name in ("module", "device_ids", "output_device", "dim", "src_device_obj"):
        assert getattr(ours, name) == getattr(stock, name)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert not hasattr(ours, "a")


def test_calls_through_without_an_accelerator(monkeypatch):
    monkeypatch.setitem(nn.DataParallel.__init__.__globals__, "_get_available_device_type", lambda: None)
    model, x = model_of(centred)("cpu"), torch.randn(5, 4)
    net = fxdp.DataParallel(model)
    assert net.device_ids == []
    assert_same(net(x), model(x))


@pytest.mark.parametrize("kind", [nn.DataParallel, fxdp.DataParallel])
def test_weights_must_be_on_the_first_device(devices, kind):
    model, x = model_of(layers)("cpu"), torch.randn(6, 4)
    net = kind(model)
    for misplace in (lambda: None, lambda: model.b.to(devices[1])):
        misplace()
        with pytest.raises(RuntimeError, match="must have its parameters and buffers on device"):
            net(x)
        model.to(devices[0])
        assert_same(net(x), model(x.to(devices[0])))


def test_lazy_modules_raise(devices):
    with pytest.raises(RuntimeError, match="uninitialized"):
        fxdp.DataParallel(nn.LazyLinear(3))(torch.randn(6, 4))


def test_hooks_run_once_per_replica(devices):
    model, seen = model_of(layers)(devices[0]), []
    net = fxdp.DataParallel(model)
    net(torch.randn(6, 4))
    model.a.register_forward_hook(lambda module, args, out: seen.append(str(out.device)))
    net(torch.randn(6, 4))
    assert sorted(seen) == list(map(str, devices))


class OwnReplicate(fxdp.DataParallel):
    def replicate(self, module, device_ids):
        return super().replicate(module, device_ids)


@pytest.mark.parametrize("kind", [fxdp.DataParallel, OwnReplicate])
def test_what_a_hook_records_is_as_under_stock(devices, kind):
    def records(kind):
        torch.manual_seed(0)
        model, by_device, rows = model_of(layers)(devices[0]), {}, []

        def hook(layer, args, output):
            by_device[output.device] = output.detach()
            rows.append(len(output))

        model.a.register_forward_hook(hook)
        net = kind(model)
        for count in (8, 7):
            net(torch.randn(count, 4))
        return by_device, sorted(rows)

    assert_same(records(kind), records(nn.DataParallel))


@pytest.mark.parametrize("key", [lambda x: x.device, lambda x: x.device.index, lambda x: str(x.device)])
def test_what_the_model_stores_by_device_is_as_under_stock(devices, key):
    def forward(self, x):
        self.store[key(x)] = self.a(x)
        return self.b(self.store[key(x)])

    net = assert_like_stock(model_of(forward, store=lambda _: {}), devices, rows=(8, 7), form="replica")
    assert {name: len(value) for name, value in net.module.store.items()} == {
        key(torch.empty(0, device=device)): rows for device, rows in zip(devices, (3, 3, 1), strict=True)
    }


def test_the_index_of_a_list_is_not_that_of_a_device(devices):
    build = model_of(lambda self, x: layers(self, x) + torch.ones(3, device=x.device) * [1, 2].index(2))
    assert_like_stock(build, devices, rows=(6,))


@pytest.mark.parametrize(
    "offset", [lambda self, x: x.device.index, lambda self, x: x.get_device(), lambda self, x: self.table[x.device]]
)
def test_a_model_that_asks_for_its_device_gets_each_replicas(devices, offset):
    table = {device: 10 * device.index for device in devices} if "table" in offset.__code__.co_names else None
    build = model_of(lambda self, x: layers(self, x) + offset(self, x), table=lambda _: table)
    assert_like_stock(build, devices, rows=(6, 7), form="replica")


def test_an_error_names_its_replica(devices):
    def forward(self, x):
        if x.device.index:
            raise KeyError("no such thing")
        return x

    with pytest.raises(KeyError, match="in replica 1 on vdev:1"):
        fxdp.DataParallel(model_of(forward)(devices[0]))(torch.randn(6, 4))


@pytest.mark.parametrize("method", ["scatter", "replicate", "parallel_apply", "gather"])
def test_a_subclass_has_its_override_called(devices, method):
    def change(self, *args):
        result = getattr(super(type(self), self), method)(*args)
        if method == "scatter":
            return [(x * (index + 1),) for index, (x,) in enumerate(result[0])], result[1]
        if method == "replicate":
            for index, replica in enumerate(result):
                replica.scale = index + 2
            return result
        return result * 2 if method == "gather" else result[::-1]

    model, x = model_of(lambda self, x: layers(self, x) * self.scale, scale=lambda _: 1)(devices[0]), torch.randn(8, 4)
    ours, stock = (type("Custom", (kind,), {method: change})(model) for kind in (fxdp.DataParallel, nn.DataParallel))
    found = [(out := net(x), torch.autograd.grad(out.square().sum(), model.a.weight)) for net in (ours, stock)]
    assert_same(*found)
    assert model.scale == 1
    assert (fxdp.report(ours).form == "graph") == (method in ("scatter", "gather"))


def test_replicas_of_a_patched_instance_can_wait_for_each_other(devices):
    barrier = threading.Barrier(3, timeout=20)
    net = fxdp.DataParallel(model_of(lambda self, x: (barrier.wait(), layers(self, x))[1])(devices[0]))
    net.replicate = lambda module, ids: fxdp.replicate(module, ids)
    assert net(torch.randn(6, 4)).shape == (6, 3)


def test_copies_and_assignments(devices):
    net, x = fxdp.DataParallel(nn.Linear(4, 3).to(devices[0])), torch.randn(6, 4)
    expected = net(x)
    assert_same([copy.deepcopy(net)(x), saved_and_loaded(net)(x)], [expected, expected])
    net.module, net.device_ids = nn.Linear(4, 2).to(devices[0]), [0, 2]
    virtual.products.clear()
    assert net(x).shape == (6, 2)
    assert set(virtual.products) == {0, 2}


def test_random_chunkings(devices):
    generator = random.Random(0)
    assert_like_stock(model_of(centred), devices, rows=[6, *(generator.randrange(1, 30) for _ in range(25))])


# --- Stock's faults: here the reference is one device ---


def assert_like_one_device(build, devices, *args, **kwargs):
    model = build(devices[0])
    virtual.products.clear()
    expected = model(*moved(args, devices[0]), **moved(kwargs, devices[0]))
    needed = sum(virtual.products.values())
    virtual.products.clear()
    assert_same(fxdp.DataParallel(model)(*args, **kwargs), expected)
    return needed


@pytest.mark.parametrize("traced", [True, False])
def test_hidden_tensors_bound_methods_and_parameters(devices, traced):
    def hidden(self, x):
        first = next(self.parameters())
        return layers(self, x.to(first.device) * self.masks[0]) if traced or x.sum() < 1e9 else x

    def build(device):
        model = model_of(None, masks=lambda _: [torch.rand(4, device=device)])(device)
        model.forward = types.MethodType(hidden, model)
        return model

    assert_work_is_shared(devices, assert_like_one_device(build, devices, torch.randn(6, 4)))


@pytest.mark.parametrize("rows", [(2, 1), (7, 1), (1, 1)])
def test_a_tensor_of_one_row_drops_no_sample(devices, rows):
    build = model_of(lambda self, x, y, scale: layers(self, x + y) * scale)
    x, y = (torch.randn(count, 4) for count in rows)
    assert_like_one_device(build, devices, x, y, scale=2)
    assert_like_one_device(build, devices, x, y=y, scale=2)


def test_inputs_that_do_not_fit_together_go_whole(devices):
    build = model_of(lambda self, x, table: layers(self, x) + table.sum())
    for rows in ((1, 6), (9, 2)):
        with pytest.warns(fxdp.FxdpWarning, match="go whole to the first device"):
            assert_like_one_device(build, devices, *(torch.randn(count, 4) for count in rows))


def test_a_short_batch_takes_only_its_share_of_one_value_per_device(devices):
    net = fxdp.DataParallel(model_of(lambda self, x, count: layers(self, x) / count)(devices[0]))
    for rows in (1, 2, 4):
        assert net(torch.randn(rows, 4), count=torch.tensor([[7]]).expand(3, 1)).shape == (rows, 3)


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    table: torch.Tensor | None = None
    name: str = "record"

    def to(self, device):
        return Record(self.x.to(device), self.table.to(device), self.name)


def test_dataclasses(devices):
    build = model_of(lambda self, record: Record(layers(self, record.x) + record.table.sum(0), name=record.name))
    needed = assert_like_one_device(build, devices, Record(torch.randn(6, 4), torch.randn(5, 3), "given"))
    assert_work_is_shared(devices, needed)


def test_an_unused_weight_has_no_gradient(devices):
    model = model_of(lambda self, x: self.a(x))(devices[0])
    fxdp.DataParallel(model)(torch.randn(6, 4)).sum().backward()
    assert model.b.weight.grad is None and model.a.weight.grad is not None


def test_attribute_writes_are_kept(devices):
    def forward(self, x):
        self.calls, self.hidden = self.calls + 1, self.a(x)
        return self.b(self.hidden)

    model, x = model_of(forward, calls=lambda _: 0)(devices[0]), torch.randn(7, 4, device=devices[0])
    fxdp.DataParallel(model)(x)
    assert_same((model.calls, model.hidden), (1, model.a(x)))


def test_a_returned_size_is_never_taken_from_the_first_chunk(devices):
    class Ungathered(fxdp.DataParallel):
        def gather(self, outputs, device):
            return [rows for _, rows in outputs]

    net = Ungathered(model_of(lambda self, x: (layers(self, x), x.shape[0]))(devices[0]))
    assert [net(torch.randn(rows, 4)) for rows in (9, 8)] == [[3, 3, 3], [3, 3, 2]]
