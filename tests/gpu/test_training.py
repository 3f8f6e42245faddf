"""Training on real accelerators: two cards where there are two, else two replicas on one."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import costs
from fxdp.runtime.cuda_graphs import static_weights
from fxdp.runtime.cuda_graphs.transfer_streams import TransferStreams
from fxdp.runtime.weights.store import WeightStore
from tests.support.cards import TWO
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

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
    has_batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in twin.modules())
    launches = ("cpu" not in pair) if has_batchnorm else sum(device != "cpu" for device in pair)
    assert report.graph_replays >= 19 * 2 * launches  # forward and backward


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


@pytest.mark.filterwarnings("error::UserWarning")
def test_cudnn_lstm_in_the_replica_form():
    build = model_of(lambda self, x: self.b(self.rnn(x)[0]), rnn=lambda _: nn.LSTM(4, 4, 2, batch_first=True))
    assert_trains_like_one_device(build, CARDS, lambda rows: (torch.randn(rows, 5, 4),), capture="eager")


def test_deleted_nets_leave_no_more_memory_than_the_first():
    def reserved_after_a_net():
        net = fxdp.parallelize(model_of(layers)("cuda"), TWO)
        for _ in range(3):
            net(torch.randn(8, 4)).sum().backward()
        del net
        gc.collect()
        torch.cuda.empty_cache()
        return sum(torch.cuda.memory_reserved(card) for card in set(TWO))

    first, *later = (reserved_after_a_net() for _ in range(4))
    assert max(later) <= first


def test_nccl_calls_on_the_side_streams():
    """With one card, NCCL has one rank: this checks the calls, not the links."""
    streams = {index: TransferStreams(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    store = WeightStore([transfers.device for transfers in streams.values()], costs.GPU)
    weights = static_weights.StaticWeights([torch.ones(64, device="cuda", requires_grad=True)], streams, store)
    chain = [buckets[0] for buckets in weights.by_replica.values()]
    flats = [torch.full((64,), 3.0 * (index == 0), device=index) for index in streams]
    with weights._on_side_streams([0]):
        static_weights._broadcast_with_nccl(chain, flats)
        static_weights._reduce_with_nccl(chain, flats)
    weights.wait()
    assert flats[0].tolist() == [3.0 * len(streams)] * 64
