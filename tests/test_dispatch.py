"""`net.run`: any method of the model, in parallel."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")


class Head(nn.Linear):
    def score(self, z):
        return self(z).sigmoid()


class Coder(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.encoder, self.heads = nn.Linear(4, 5), nn.ModuleList([Head(5, 2)])
        self.masks = [torch.arange(5.0, device=device)]
        self.to(device)

    def forward(self, x):
        return self.heads[0](self.encode(x))

    def encode(self, x, method="tanh", target=1.0):
        return getattr(self.encoder(x), method)() * self.masks[0] * target

    def centre(self, x):
        z = self.encoder(x)
        return z - z.mean(0)

    def look_up(self, x, table):
        return self.encoder(x @ table.T @ table)

    def remember(self, x):
        self.memory = self.encoder(x)
        return x

    def recall(self, x):
        return self.memory + self.encoder(x)

    def count_up(self, start, pad_token_id=-1):
        """Each row counts up to five, so the longest sets the width."""
        tokens = start[:, None] + torch.arange(6 - int(start.min()), device=start.device)
        return tokens.masked_fill(tokens > 5, pad_token_id)

    def count_with_mask(self, start, pad_token_id=-1):
        tokens = self.count_up(start, pad_token_id)
        return {"tokens": tokens, "mask": tokens != pad_token_id}

    def generate(self, x, steps):
        for _ in range(steps):
            x = self.encoder(x)[:, :4]
        return x


def running(method, **keywords):
    """A ``call`` for the parity helper: through ``run`` on the net, directly on the twin."""

    def call(subject, module, *args):
        if isinstance(subject, fxdp.ParallelModule):
            return subject.run(method, *args, **keywords)
        owner, _, name = method.rpartition(".")
        return getattr(module.get_submodule(owner), name)(*args, **keywords)

    return call


@pytest.mark.parametrize(("method", "width"), [("encode", 4), ("heads.0.score", 5), ("encoder", 4)])
def test_methods_train_like_one_device(devices, capture, method, width):
    inputs = lambda rows: (torch.randn(rows, width, requires_grad=True),)  # noqa: E731
    net = assert_trains_like_one_device(Coder, devices, inputs, rows=(7, 8, 1), call=running(method), capture=capture)
    assert fxdp.report(net).traces == (capture == "graph")


def test_a_captured_method_is_exact_across_samples(devices):
    with warnings.catch_warnings(action="ignore"):
        assert_trains_like_one_device(Coder, devices, call=running("centre"), capture="auto")


def test_keywords_are_the_methods_own_and_the_report_follows_the_latest_call(devices):
    model, x = Coder(devices[0]), torch.randn(7, 4).to(devices[0])
    net = fxdp.parallelize(model, devices, criterion=nn.MSELoss())
    assert_same(net.run("encode", x, method="relu", target=2.0), model.encode(x, "relu", 2.0))
    report = fxdp.report(net)
    assert (report.form, report.rows[0].location) == ("graph", "encode")
    assert ("lower attributes", "masks[0]") in [row[:2] for row in report.rows]
    assert_same(net.run("forward", x, target=x[:, :2]), nn.MSELoss()(model(x), x[:, :2]))
    assert "encode" not in [row.location for row in fxdp.report(net).rows]
    net.run("encode", x, method="relu", target=2.0)
    assert (fxdp.report(net).rows, fxdp.report(net).traces) == (report.rows, 2)

    model.encode = lambda x: model.encoder(x)
    assert_same(net.run("encode", x), model.encoder(x))


def test_each_method_has_its_own_roles(devices, capture):
    model, x, table = Coder(devices[0]), torch.randn(7, 4).to(devices[0]), torch.randn(7, 4).to(devices[0])
    methods = {"look_up": {"in_dims": {"table": None}}}
    net = fxdp.parallelize(model, devices, in_dims={"x": 1}, methods=methods, capture=capture)
    assert_same(net(x[None]), model(x[None]))
    assert_same(net.run("look_up", x, table), model.look_up(x, table))


def test_one_method_finds_what_another_stored(devices):
    model, x = Coder(devices[0]), torch.randn(7, 4).to(devices[0])
    net = fxdp.parallelize(model, devices, capture="eager")
    net.run("remember", x)
    assert_same(net.run("recall", 2 * x), model.encoder(x) + model.encoder(2 * x))


def test_dropping_the_net_frees_what_its_methods_hold_without_a_collection(devices, capture):
    net = fxdp.parallelize(Coder(devices[0]), devices, capture=capture)
    net.run("encode", torch.randn(7, 4))
    gc.collect()  # tracing leaves cycles of its own
    resources = weakref.ref(net._dispatcher._resources)
    del net
    assert resources() is None


def test_a_decoding_loop_is_not_traced(devices):
    model, x = Coder(devices[0]), torch.randn(7, 4).to(devices[0])
    net, expected = fxdp.parallelize(model, devices), model.generate(x, 50)
    virtual.products.clear()
    assert_same(net.run("generate", x, 50), expected)
    assert all(virtual.products[device.index] for device in devices)
    assert fxdp.report(net).form == "islands" and "generate is a loop" in fxdp.report(net).reason
    assert fxdp.report(net).traces <= 3
    net = fxdp.parallelize(model, devices, methods={"generate": {"capture": "graph"}})
    assert_same(net.run("generate", x, 2), model.generate(x, 2))
    assert fxdp.report(net).form == "graph"


# On three devices: unequal shards, equal ones, and ones that are as wide as they are tall.
STARTS = [[4, 5, 5, 0, 3, 5, 5], [5, 5, 1, 2, 3, 4], [3, 4, 5, 4, 5, 4, 4], [4, 5, 4, 4, 5, 4]]


@pytest.mark.parametrize("start", STARTS)
def test_sequences_are_padded_with_the_value_that_was_named(devices, start):
    model, start = Coder(devices[0]), torch.tensor(start).to(devices[0])
    net = fxdp.parallelize(model, devices, capture="eager")
    assert_same(net.run("count_up", start, pad_token_id=9), model.count_up(start, 9))
    methods = {"count_with_mask": {"pad_value": {"tokens": -1, "mask": False}, "out_dims": 0}}
    net = fxdp.parallelize(model, devices, capture="eager", methods=methods)
    assert_same(net.run("count_with_mask", start), model.count_with_mask(start))
    model.forward = model.count_up
    assert_same(fxdp.parallelize(model, devices, capture="eager", pad_value=-1)(start), model.count_up(start))


@pytest.mark.parametrize("start", STARTS[:3])
def test_no_pad_value_is_invented(devices, start):
    net, start = fxdp.parallelize(Coder(), devices, capture="eager"), torch.tensor(start)
    with pytest.raises(fxdp.FxdpError, match=r"(?s)name the pad_value.*methods=\{'count_up'"):
        net.run("count_up", start)
    with pytest.raises(fxdp.FxdpError, match="name the pad_value"):
        net.run("count_with_mask", start, pad_token_id=9)
    net = fxdp.parallelize(Coder(), devices, capture="eager", methods={"count_with_mask": {"pad_value": -1}})
    with pytest.raises(fxdp.FxdpError, match=r"pad output\['mask'\] with -1, which torch.bool cannot hold"):
        net.run("count_with_mask", start)


@pytest.mark.parametrize(
    ("name", "message"),
    [("decode", "no method 'decode'"), ("masks", "is a list, not a method"), (torch.ones(2), "Give a string")],
)
def test_a_wrong_name(name, message):
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize(Coder(), ["cpu", "cpu"]).run(name, torch.ones(2, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["encode"]}, "Give options by method"),
        ({"methods": {"decode": {}}}, "no method 'decode'"),
        ({"methods": {"forward": {}}}, "to parallelize directly"),
        ({"methods": {"encode": {"shares": [1]}}}, "sets 'shares'. Choose from"),
        ({"methods": {"encode": {"in_dims": {"table": 0}}}}, r"methods\['encode'\].*which encode does not take"),
        ({"pad_value": "<pad>"}, "Give a number"),
    ],
)
def test_bad_options(devices, options, message):
    model = Coder()
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize(model, devices, **options)
    assert model.encoder.weight.is_cpu


def test_methods_and_conversions_beside_cuda_graphs(graph_devices):
    model, twin = Coder(graph_devices[0]), Coder(graph_devices[0])
    twin.load_state_dict(model.state_dict())
    net = fxdp.parallelize(model, graph_devices, capture="graph")
    for dtype in (torch.float32, torch.float64):
        before = fxdp.report(net.to(dtype)).graph_replays
        twin.to(dtype)
        for _ in range(3):
            x = torch.randn(7, 4).to(graph_devices[0], dtype)
            net.run("heads.0.score", net.run("encode", x)).square().sum().backward()
            net(x).sum().backward()
            (twin.heads[0].score(twin.encode(x)).square().sum() + twin(x).sum()).backward()
            assert_same(gradients(net), gradients(twin))
        assert fxdp.report(net).graph_replays > before
