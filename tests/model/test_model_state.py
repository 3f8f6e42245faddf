"""Whatever a model keeps, and however it is edited between calls, in both forms."""

import collections
import functools
import logging
import threading
import types

import pytest
import torch
from torch import nn

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of


def weights(model, *shape):
    return torch.rand(*shape).to(model.a.weight.device)


class Holder:
    def __init__(self, scale):
        self.scale, self.lock, self.calls = scale, threading.Lock(), 0


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def closure_over(scale):
    return lambda x: x * scale


def scaled(scale, x):
    return x * scale


def cyclic(model):
    loop = {"model": model, "scale": weights(model, 3)}
    loop["loop"] = loop
    return loop


Pair = collections.namedtuple("Pair", "scale shift")

HIDDEN = {
    "attribute": (lambda m: weights(m, 3), lambda h, x: x * h),
    "list in a dict": (lambda m: {"scales": [weights(m, 3)]}, lambda h, x: x * h["scales"][0]),
    "named tuple": (lambda m: Pair(weights(m, 3), weights(m, 3)), lambda h, x: x * h.scale + h.shift),
    "plain object": (lambda m: Holder(weights(m, 3)), lambda h, x: x * h.scale),
    "slots": (lambda m: Slotted(weights(m, 3)), lambda h, x: x * h.scale),
    "namespace": (lambda m: types.SimpleNamespace(scale=weights(m, 3)), lambda h, x: x * h.scale),
    "closure": (lambda m: closure_over(weights(m, 3)), lambda h, x: h(x)),
    "default argument": (lambda m: lambda x, scale=weights(m, 3): x * scale, lambda h, x: h(x)),  # noqa: B008
    "partial": (lambda m: functools.partial(scaled, weights(m, 3)), lambda h, x: h(x)),
    "bound method": (lambda m: types.MethodType(lambda m, x: x + m.b.bias, m), lambda h, x: h(x)),
    "cycle": (cyclic, lambda h, x: x * h["loop"]["scale"] + h["model"].b.bias),
    "stored device": (lambda m: m.a.weight.device, lambda h, x: x + torch.arange(3, device=h)),
    "stored device name": (lambda m: str(m.a.weight.device), lambda h, x: x + torch.arange(3).to(h)),
}


@pytest.mark.parametrize("place", HIDDEN)
def test_hidden_state(devices, capture, place):
    make, use = HIDDEN[place]
    build = model_of(lambda self, x: use(self.hidden, layers(self, x)), hidden=make)
    net = assert_trains_like_one_device(build, devices, capture=capture)
    assert any(row.location.startswith("hidden") for row in fxdp.report(net).rows)


def test_instance_forward_and_layers_in_a_plain_list(devices, capture):
    def build(device):
        model = model_of(None, path=lambda m: [m.a, m.b])(device)
        model.forward = types.MethodType(lambda self, x: self.path[1](self.path[0](x)), model)
        return model

    assert_trains_like_one_device(build, devices, capture=capture)


def test_parameter_outside_the_module_tree_gets_its_gradient(devices, capture):
    build = model_of(lambda self, x: layers(self, x) * self.extra[0], extra=lambda m: [nn.Parameter(weights(m, 3))])
    assert_trains_like_one_device(build, devices, capture=capture, observe=lambda m: m.extra[0].grad.clone())


def test_parameters_and_hard_coded_devices_in_forward(capture):
    def forward(self, x):
        x = x.to(next(self.parameters()).device) + torch.ones(4).cuda() + torch.ones(4, device="cuda:0")
        return layers(self, x.to("cuda"))

    if torch.cuda.is_available():
        pytest.skip("test_gpu.py covers real devices")
    with fxdp.virtual_devices(3, redirect_cuda=True) as devices:
        assert_trains_like_one_device(model_of(forward), devices, capture=capture)


@pytest.mark.parametrize("stores_device", [False, True])
def test_model_built_on_the_cpu_keeps_its_hidden_tensors_there(devices, capture, stores_device):
    def forward(self, x):
        out = torch.zeros(len(x), 3, device=self.device if stores_device else x.device)
        out[:, 1:] = layers(self, x[:, self.orders[0]] * self.masks[0])[:, 1:]
        return out

    members = {"masks": lambda _: [torch.rand(4)], "orders": lambda _: [torch.randperm(4)]}
    model = model_of(forward, **members, **({"device": lambda _: torch.device("cpu")} if stores_device else {}))("cpu")
    batches = [torch.randn(rows, 4) for rows in (7, 1)]
    expected = [model(x).to(devices[0]) for x in batches]
    net = fxdp.parallelize(model, devices, capture=capture)
    fxdp.virtual.products.clear()
    assert_same([net(x) for x in batches], expected)
    assert all(fxdp.virtual.products[index] for index in range(3))
    assert model.masks[0].is_cpu


def test_side_effects_happen_once_on_whole_batch_values(devices, capture):
    def forward(self, x):
        self.calls += 1
        self.holder.calls += 1
        self.seen += 1
        self.hidden = self.a(x)
        self.history.append(self.hidden.detach())
        self.table = torch.arange(2.0, device=x.device)  # as long as a shard, by chance
        return self.b(self.hidden) * self.calls

    def build(device):
        model = model_of(forward, calls=lambda _: 0, history=lambda _: [], holder=lambda _: Holder(1))(device)
        model.register_buffer("seen", torch.zeros((), device=device))
        return model

    def observe(model):
        return model.calls, model.holder.calls, model.hidden, list(model.history), model.table

    assert_trains_like_one_device(build, devices, capture=capture, observe=observe, rows=(7, 6, 6, 4))


def test_hook_collects_the_whole_batch(devices, capture):
    stores = {}

    def build(device):
        model, store = model_of(layers)(device), {}
        model.a.register_forward_hook(lambda layer, args, out: store.update(a=out))
        stores[model] = store
        return model

    assert_trains_like_one_device(build, devices, capture=capture, observe=lambda model: stores[model]["a"])


def test_replica_form_runs_a_hook_on_each_device_in_threads_that_persist(devices):
    model, seen = model_of(layers)(devices[0]), []
    model.a.register_forward_hook(lambda layer, args, out: seen.append((out.device, threading.get_ident())))
    net = fxdp.parallelize(model, devices, capture="eager")
    net(torch.randn(6, 4))
    net(torch.randn(6, 4))
    assert [device for device, _ in seen] == devices * 2
    assert len(set(seen)) == len({thread for _, thread in seen}) == 3


def test_logging_does_not_stop_the_capture(devices):
    logger = logging.getLogger("model")

    def forward(self, x):
        logger.debug("forward")
        return layers(self, x)

    assert_trains_like_one_device(model_of(forward), devices)


def with_a_late_layer(self, x):
    if self.head is None:
        self.head = nn.Linear(4, 2).to(x.device)
    return self.head(self.a(x))


def test_layer_that_forward_makes_on_first_use(devices):
    model, x = model_of(with_a_late_layer, head=lambda _: None)(devices[0]), torch.randn(7, 4, device=devices[0])
    net = fxdp.parallelize(model, devices)
    for _ in range(2):
        assert_same(net(x), model(x))
    assert fxdp.report(net).form == "graph"


def test_replicas_that_each_make_a_layer_are_warned_of(devices):
    for wrap in (fxdp.DataParallel, lambda model: fxdp.parallelize(model, devices, capture="eager")):
        model, x = model_of(with_a_late_layer, head=lambda _: None)(devices[0]), torch.randn(12, 4, device=devices[0])
        net = wrap(model)
        with pytest.warns(fxdp.FxdpWarning, match="Each replica made its own weights for head"):
            net(x)
        assert_same(net(x), model(x))


def test_model_that_sets_itself_up_under_a_lock_on_first_use(devices):
    lock = threading.Lock()

    def forward(self, x):
        if not self.is_ready:
            with lock:
                self.is_ready = True
        return layers(self, x).softmax(0)

    net = assert_trains_like_one_device(
        model_of(forward, is_ready=lambda _: False), devices, rows=(4, 7), capture="auto"
    )
    assert fxdp.report(net).form == "graph"


def load_other_weights(model):
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})


EDITS = {
    "number": lambda m: setattr(m, "heat", m.heat * 2),
    "flag": lambda m: setattr(m, "flip", not m.flip),
    "weights through data": lambda m: m.a.weight.data.mul_(2),
    "replaced parameter": lambda m: setattr(m.b, "bias", nn.Parameter(weights(m, 3))),
    "hidden tensor in place": lambda m: m.masks[0].mul_(2),
    "hidden tensor replaced": lambda m: m.masks.__setitem__(0, weights(m, 4)),
    "list grown": lambda m: m.masks.append(weights(m, 4)),
    "replaced layer": lambda m: setattr(m, "b", nn.Linear(4, 5).to(m.a.weight.device)),
    "frozen": lambda m: m.a.requires_grad_(not m.a.weight.requires_grad),
    "added hook": lambda m: m.a.register_forward_hook(lambda layer, args, out: out * 2),
    "added pre-hook": lambda m: m.register_forward_pre_hook(lambda layer, args: (args[0] + 1,)),
    "mode of a part": lambda m: m.drop.train(not m.drop.training),
    "instance forward": lambda m: setattr(m.a, "forward", types.MethodType(lambda a, x: -(x @ a.weight), m.a)),
    "load_state_dict": load_other_weights,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_calls_are_seen(devices, capture, edit):
    def forward(self, x):
        for mask in self.masks:
            x = x * mask
        out = layers(self, x + self.drop(x)) / self.heat
        return -out if self.flip else out

    build = model_of(
        forward, heat=lambda _: 1.0, flip=lambda _: False, masks=lambda m: [weights(m, 4)], drop=lambda _: nn.Dropout(1)
    )
    between = lambda model, step: step >= 2 and EDITS[edit](model)  # noqa: E731
    assert_trains_like_one_device(build, devices, capture=capture, between=between, rows=(7,) * 4)


def test_global_hook_added_between_calls(devices, capture):
    model = model_of(layers)(devices[0])
    net, x = fxdp.parallelize(model, devices, capture=capture), torch.randn(6, 4, device=devices[0])
    before = net(x)
    with nn.modules.module.register_module_forward_hook(
        lambda m, args, out: out * 2 if m is model.b or type(m) is nn.Linear else None
    ):
        assert_same(net(x), model(x))
    assert_same(net(x), before)


def test_a_number_that_changes_on_every_call_stays_in_the_graph_form(devices):
    build = model_of(lambda self, x: layers(self, x) / self.heat, heat=lambda _: 1.0)
    between = lambda model, step: setattr(model, "heat", 1 + step / 10)  # noqa: E731
    net = assert_trains_like_one_device(build, devices, capture="auto", between=between, rows=(6,) * 12)
    assert fxdp.report(net).form == "graph"


def test_lazy_modules_are_initialised_by_the_first_call():
    model = nn.Sequential(nn.LazyLinear(3))
    net, x = fxdp.parallelize(model, ["cpu", "cpu"], capture="graph"), torch.randn(6, 4)
    assert_same([net(x), net(x)], [model(x)] * 2)
    assert fxdp.report(net).form == "graph"
