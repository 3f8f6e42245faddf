"""Models and batches at the edge of what a module may be."""

import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore:fxdp could not capture the model")

CPUS = ["cpu"] * 3


@pytest.fixture(params=["auto", "eager"])
def capture(request):
    return request.param


def test_lazy_modules(devices, capture):
    def build(device):
        return nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(3)).to(device)

    twin, net = build(devices[0]), fxdp.parallelize(build(devices[0]), devices, capture=capture)
    x = torch.randn(7, 4, device=devices[0])
    net(x)
    twin.load_state_dict(net.state_dict())
    for subject in (net, twin):
        subject(x).square().sum().backward()
    assert_same(gradients(net), gradients(twin))
    assert fxdp.report(net).form == ("graph" if capture == "auto" else "replica")


def test_a_lazy_module_that_is_put_in_later(devices, capture):
    model, x = model_of(layers)(devices[0]), torch.randn(7, 4, device=devices[0])
    net = fxdp.parallelize(model, devices, capture=capture)
    net(x)
    model.b = nn.LazyLinear(5, device=devices[0])
    for _ in range(2):
        assert_same(net(x), model(x))
    assert fxdp.report(net).form == ("graph" if capture == "auto" else "replica")


def test_a_lazy_module_that_is_never_used_is_warned_of(devices, capture):
    model, x = model_of(layers, spare=lambda _: nn.LazyLinear(2))(devices[0]), torch.randn(7, 4, device=devices[0])
    net = fxdp.parallelize(model, devices, capture=capture)
    with pytest.warns(fxdp.FxdpWarning, match=r"spare\.weight is still uninitialized"):
        assert_same(net(x), model(x))
    del model.spare
    assert_same(net(x), model(x))
    assert fxdp.report(net).reason != "no batch has been split yet"


def test_weak_proxies(devices, capture):
    def build(device):
        model = model_of(lambda self, x: self.a.parent.b(self.a(x)))(device)
        vars(model.a).update(parent=weakref.proxy(model), gone=weakref.proxy(nn.Tanh()), other=weakref.proxy(kept))
        return model

    kept = Counted()
    assert_trains_like_one_device(build, devices, capture=capture)


def test_complex_weights_inputs_and_outputs(graph_devices, capture):
    def forward(self, x):
        return torch.fft.fft(self.mix(x * self.phases[0]).conj()), x.abs()

    members = {
        "mix": lambda _: nn.Linear(4, 4, dtype=torch.cfloat),
        "phases": lambda _: [torch.randn(4, dtype=torch.cfloat).to(graph_devices[0])],
    }
    model = model_of(forward, **members)(graph_devices[0])
    net = fxdp.parallelize(model, graph_devices, capture=capture)
    for _ in range(3):
        x, found = torch.randn(7, 4, dtype=torch.cfloat, device=graph_devices[0], requires_grad=True), []
        for subject in (net, model):
            spectrum, size = subject(x)
            found.append((spectrum, torch.autograd.grad(spectrum.imag.sum() + size.sum(), [x, model.mix.weight])))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("kind", ["attribute", "buffer", "argument"])
def test_a_sparse_matrix(graph_devices, capture, kind, layout):
    matrix = torch.eye(4).roll(1, 0).to_sparse(layout=layout).to(graph_devices[0])
    model = model_of(lambda self, x, given: self.b(((self.m if given is None else given) @ self.a(x).T).T))(
        graph_devices[0]
    )
    model.register_buffer("m", matrix) if kind == "buffer" else setattr(model, "m", matrix)
    net, given = fxdp.parallelize(model, graph_devices, capture=capture), matrix if kind == "argument" else None
    for _ in range(3):
        x = torch.randn(7, 4, device=graph_devices[0])
        found = [(out := f(x, given), torch.autograd.grad(out.sum(), model.a.weight)) for f in (net, model)]
        assert_same(*found)


def test_no_parameters(graph_devices, capture):
    def inputs(rows):
        return (torch.randn(rows, 4, requires_grad=True),)

    for build in (lambda _: nn.Softmax(1), lambda _: nn.Identity()):
        assert_trains_like_one_device(build, graph_devices, inputs, rows=(7, 7, 7), capture=capture)


def test_an_empty_batch_between_others(devices, capture):
    assert_trains_like_one_device(model_of(layers), devices, rows=(0, 7, 0, 1, 7), capture=capture)


def test_reference_cycles(devices, capture):
    def ring(model):
        found = {"owner": model, "scale": torch.rand(4).to(devices[0])}
        found["itself"] = [found]
        return found

    def forward(self, x):
        return self.ring["itself"][0]["owner"].b(self.a(x) * self.ring["scale"])

    assert_trains_like_one_device(model_of(forward, ring=ring), devices, capture=capture)


def test_a_lock_an_open_file_and_a_generator(devices, capture, tmp_path):
    def forward(self, x):
        with self.lock:
            self.log.write("." * len(x))
        return layers(self, x)

    with open(tmp_path / "log", "w") as log:
        members = {"lock": lambda _: threading.Lock(), "log": lambda _: log, "stream": lambda _: (i for i in "ab")}
        assert_trains_like_one_device(model_of(forward, **members), devices, rows=(7, 7), spread=False, capture=capture)
    assert (tmp_path / "log").read_text() == "." * 28


class Counted:
    """Counts how often its items are looked at."""

    looks = 0

    def __iter__(self):
        type(self).looks += 1
        return super().__iter__()


class Samples(Counted, list):
    pass


class Corpus(Dataset):
    def __init__(self, items):
        self.items = items


@pytest.mark.parametrize(
    "make", [lambda: [[0] * 1000 for _ in range(1000)], lambda: [{"id": i, "text": ""} for i in range(8000)]]
)
def test_nested_data_is_shared_but_a_tensor_beside_it_is_not(devices, make):
    def forward(self, x):
        seen.append((id(self.held["data"]), self.held["scales"][0].device))
        return layers(self, x)

    seen, data = [], make()
    model = model_of(forward, held=lambda _: {"data": data, "scales": [torch.ones(4, device=devices[0])]})(devices[0])
    fxdp.parallelize(model, devices, capture="eager")(torch.randn(7, 4))
    assert seen == [(id(data), device) for device in devices]


@pytest.mark.parametrize("holder", [lambda items: items, Corpus, lambda items: {"train": items}])
def test_a_million_items_in_an_attribute_are_not_walked(capture, holder):
    model, x = model_of(layers, data=lambda _: holder(Samples([[0]] * 10**6)))("cpu"), torch.randn(7, 4)
    net, Samples.looks = fxdp.parallelize(model, CPUS, capture=capture), 0
    for _ in range(3):
        assert_same(net(x), model(x))
    assert Samples.looks == 0


class Settings:
    __slots__ = ("values",)

    def __init__(self):
        self.values = {"gain": 2.0}

    def __getattr__(self, name):
        return object.__getattribute__(self, "values")[name] if name == "gain" else {}[name]


def test_an_object_whose_missing_attributes_raise_key_error(devices):
    model = model_of(lambda self, x: layers(self, x) * self.settings.gain, settings=lambda _: Settings())(devices[0])
    x = torch.randn(6, 4).to(devices[0])
    assert_same(fxdp.parallelize(model, devices)(x), model(x))
