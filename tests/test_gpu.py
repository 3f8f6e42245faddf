"""Training on real accelerators: two cards where there are two, else two replicas on one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp.runtime.graphs import recording, store
from fxdp.runtime.graphs.lane import Lane
from fxdp.runtime.graphs.port import Port
from tests.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TWO = [0, min(1, max(torch.cuda.device_count() - 1, 0))]
CARDS = [f"cuda:{index}" for index in TWO]
PAIRS = pytest.mark.parametrize("pair", [TWO, ["cuda:0", "cpu"]], ids=["cuda", "cuda and cpu"])


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)
    )


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(12, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(6 * 32, 5))


@PAIRS
@pytest.mark.parametrize(("build", "shape"), [(convnet, (3, 12, 12)), (encoder, (6, 12))])
def test_twenty_optimizer_steps_follow_one_device(pair, build, shape):
    twin = build().cuda()
    net = fxdp.parallelize(copy.deepcopy(twin), pair, criterion=nn.CrossEntropyLoss(), sync_batchnorm=True)
    optimizers = [torch.optim.SGD(module.parameters(), 0.02, momentum=0.9) for module in (net, twin)]
    for _ in range(20):
        x, y = torch.randn(9, *shape, device="cuda"), torch.randint(5, (9,), device="cuda")
        losses = net(x, target=y), F.cross_entropy(twin(x), y)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert_same(*losses, tolerance=1e-3)
    assert_same(net.state_dict(), twin.state_dict(), tolerance=1e-3)
    report = fxdp.report(net)
    assert report.form == "graph"
    assert report.graph_replays >= 19 * 2 * sum(device != "cpu" for device in pair)  # forward and backward


@PAIRS
def test_bf16_autocast_stays_bf16(pair, capture):
    model = model_of(layers)("cuda")
    net = fxdp.parallelize(model, pair, capture=capture)
    for _ in range(3):
        x = torch.randn(8, 4, device="cuda") * 1e5  # beyond fp16
        with torch.autocast("cuda", torch.bfloat16):
            actual, expected = net(x), model(x)
        assert actual.dtype == torch.bfloat16
        assert_same(actual, expected, tolerance=2e-2)
        actual.sum().backward()


def test_fp16_with_a_grad_scaler_and_channels_last():
    twin = convnet().cuda().to(memory_format=torch.channels_last).eval()
    net = fxdp.parallelize(copy.deepcopy(twin), TWO)
    for _ in range(4):
        x = torch.randn(8, 3, 12, 12, device="cuda").to(memory_format=torch.channels_last)
        for module in (net, twin):
            module.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = module(x).square().mean()
            torch.amp.GradScaler(init_scale=256).scale(loss).backward()
        assert_same(gradients(net), gradients(twin), tolerance=1e-2)
    assert net.module[0].weight.grad.stride() == twin[0].weight.grad.stride()
    assert fxdp.report(net).graph_replays > 0


def test_caller_on_a_busy_side_stream():
    def call(net, model, x):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # a missing wait would read the input before it is doubled
            out = net(x * 2)
            out.square().sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        return out.detach()

    net = assert_trains_like_one_device(model_of(layers), CARDS, rows=(7,) * 5, call=call)
    assert fxdp.report(net).graph_replays > 0


def test_attention_dropout_differs_between_replicas_and_follows_the_seed(capture):
    model = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.5, batch_first=True).cuda()
    net, x = fxdp.parallelize(model, TWO, capture=capture), torch.randn(1, 16, 64, device="cuda").repeat(4, 1, 1)
    runs = []
    for _ in range(3):
        torch.manual_seed(1)
        net.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            out = net(x)
        out.float().cos().sum().backward()
        runs.append((out, gradients(net)))
    assert not torch.equal(runs[0][0][:2], runs[0][0][2:])
    assert_same(runs[1], runs[0], tolerance=1e-2)
    assert_same(runs[2], runs[0], tolerance=1e-2)


@PAIRS
def test_hidden_tensors_stored_devices_and_hard_coded_devices(pair, capture):
    def forward(self, x):
        mask = torch.ones(4, device=self.device) + torch.ones(4).cuda() + torch.tensor([1.0, 2, 3, 4], device="cuda:0")
        return layers(self, x[:, self.orders[0]] * mask)[:, [2, 0]]

    build = model_of(forward, device=lambda _: torch.device("cuda:0"), orders=lambda _: [torch.randperm(4).cuda()])
    devices = [f"cuda:{name}" if isinstance(name, int) else name for name in pair]
    assert_trains_like_one_device(build, devices, rows=(7,) * 4, capture=capture)


@pytest.mark.filterwarnings("error::UserWarning")
def test_cudnn_lstm_in_the_replica_form():
    build = model_of(lambda self, x: self.b(self.rnn(x)[0]), rnn=lambda _: nn.LSTM(4, 4, 2, batch_first=True))
    assert_trains_like_one_device(build, CARDS, lambda rows: (torch.randn(rows, 5, 4),), capture="eager")


@pytest.mark.parametrize("delayed", ["transfers", "replicas"])
def test_buckets_wait_for_each_other_when_a_stream_is_late(monkeypatch, delayed):
    """A missing wait would read the previous step's weights or an unfinished gradient."""
    owner, name = (Port, "receiving") if delayed == "transfers" else (Lane, "_start")
    original = getattr(owner, name)

    def late(self, *events):
        original(self, *events)
        with torch.cuda.stream(getattr(self, "_stream", None)):
            torch.cuda._sleep(5_000_000)

    def build(device):
        return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(4, 4), nn.Tanh()))).to(device)

    def shake(model, step):
        for parameter in model.parameters():
            parameter.data.mul_(-1.1)

    monkeypatch.setattr(owner, name, late)
    monkeypatch.setattr(store, "_SMALLEST_BUCKET_BYTES", 1)
    net = assert_trains_like_one_device(build, CARDS * 2, rows=(9,) * 6, between=shake)
    assert fxdp.report(net).graph_replays > 0


def test_replicas_with_side_streams_of_their_own(monkeypatch):
    """On one card this takes the branches that distinct cards take without NCCL."""
    make = recording.Arena.__init__

    def with_own_ports(arena, devices):
        make(arena, devices)
        arena.ports = {index: Port(port.device) for index, port in arena.ports.items()}

    monkeypatch.setattr(recording.Arena, "__init__", with_own_ports)
    assert_trains_like_one_device(model_of(layers), CARDS * 2, rows=(9,) * 6)


def test_nccl_calls_on_the_side_streams():
    """With one card, NCCL has one rank: this checks the calls, not the links."""
    ports = {index: Port(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    weights = store.WeightStore([torch.ones(64, device="cuda", requires_grad=True)], ports, frees_weights=True)
    chain = [parcels[0] for parcels in weights.parcels.values()]
    flats = [torch.full((64,), 3.0 * (index == 0), device=index) for index in ports]
    weights.open()
    with weights._on_side_streams("test"):
        store._broadcast_with_nccl(chain, flats)
        store._reduce_with_nccl(chain, flats)
    weights.close()
    assert flats[0].tolist() == [3.0 * len(ports)] * 64
