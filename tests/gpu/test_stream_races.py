"""Streams are held up on purpose, so that a missing wait or an early reuse of memory changes the result."""

import copy

import pytest
import torch
from torch import nn

import fxdp
from fxdp.runtime.cuda_graphs import recording, transfer_streams
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream
from fxdp.runtime.cuda_graphs.transfer_streams import TransferStreams
from tests.support.cards import CARDS
from tests.support.costs import change_costs
from tests.support.parity import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDTH, ROWS, CALM_STEPS, STEPS = 64, 12, 3, 7
LATE = ["caller", "first replica", "other replicas", "inbound", "outbound"]


def stall(stream=None):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(4_000_000)


@pytest.fixture(autouse=True)
def as_on_distinct_cards(monkeypatch):
    """Several buckets, and side streams for each replica even where replicas share a card."""
    make = recording.GraphPool.__init__

    def with_own_transfers(pool, devices, weights):
        make(pool, devices, weights)
        if len(set(devices)) < len(devices):
            pool.transfer_streams = {
                index: TransferStreams(transfers.device) for index, transfers in pool.transfer_streams.items()
            }
        for index, stream in pool.streams.items():
            stream.name = "other replicas" if index else "first replica"

    monkeypatch.setattr(transfer_streams, "side_streams", transfer_streams.side_streams.__wrapped__)
    monkeypatch.setattr(recording.GraphPool, "__init__", with_own_transfers)
    change_costs(monkeypatch.setattr, smallest_bucket_bytes=1)


def hold_up(monkeypatch, late):
    def after(owner, name, stream_of):
        original = getattr(owner, name)

        def delayed(self, *args):
            original(self, *args)
            if stream := stream_of(self):
                stall(stream)

        monkeypatch.setattr(owner, name, delayed)

    after(ReplicaStream, "_start", lambda stream: getattr(stream, "name", None) == late and stream.handle)
    after(TransferStreams, "receiving", lambda transfers: late == "inbound" and transfers._inbound)
    after(TransferStreams, "sending", lambda transfers: late == "outbound" and transfers._outbound)


def train(net, batches, late=None, once_warm=lambda: None):
    """The script never waits, and writes NaN over whatever memory is free."""
    results, batch = [], torch.empty_like(batches[0])
    for number, source in enumerate(batches):
        if number == CALM_STEPS:
            once_warm()
        if late == "caller":
            stall()
        for parameter in net.parameters() if number != STEPS - 2 else ():
            parameter.data.mul_(-1.05)
        output = net(batch.copy_(source))
        scribble()
        if late == "caller":
            stall()
        net.zero_grad()
        output.square().sum().backward()
        results.append([output.detach(), *(parameter.grad.clone() for parameter in net.parameters())])
        scribble()
    return results


def scribble():
    return [torch.full((size,), torch.nan, device="cuda") for size in (WIDTH, ROWS * WIDTH, WIDTH * (WIDTH + 1)) * 6]


def compare(make_net, late, stream, once_warm, norm=nn.Identity):
    parts = (part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh(), norm(WIDTH)))
    twin = nn.Sequential(*parts).cuda()
    net, batches = make_net(copy.deepcopy(twin)), torch.randn(STEPS, ROWS, WIDTH, device="cuda")
    expected = train(twin, batches)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        actual = train(net, batches, late, once_warm)
    torch.cuda.synchronize()
    assert_same([[output, *(grad.cuda(0) for grad in grads)] for output, *grads in actual], expected, tolerance=1e-3)
    return net


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("late", LATE)
@pytest.mark.parametrize("wrap", [fxdp.parallelize, fxdp.DataParallel])
def test_a_late_stream_changes_nothing(monkeypatch, wrap, late, side):
    stream = torch.cuda.Stream() if side else None
    net = compare(lambda model: wrap(model, CARDS), late, stream, lambda: hold_up(monkeypatch, late))
    assert fxdp.report(net).graph_replays > 0


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("late", LATE)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_late_stream_changes_nothing_between_exchanges(monkeypatch, cuda_graphs, late, side):
    def make_net(model):
        return fxdp.parallelize(model, CARDS, cuda_graphs=cuda_graphs)

    net = compare(
        make_net, late, torch.cuda.Stream() if side else None, lambda: hold_up(monkeypatch, late), nn.BatchNorm1d
    )
    assert fxdp.report(net).graph_replays == 2 * (STEPS - 1) * cuda_graphs


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="a pipeline needs two devices")
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("late", LATE[:3])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_late_stream_changes_nothing_in_a_pipeline(monkeypatch, cuda_graphs, late, side):
    def make_net(model):
        return fxdp.parallelize(model, CARDS, pipeline=True, microbatches=4, cuda_graphs=cuda_graphs)

    net = compare(make_net, late, torch.cuda.Stream() if side else None, lambda: hold_up(monkeypatch, late))
    assert (fxdp.report(net).form, fxdp.report(net).graph_replays > 0) == ("pipeline", cuda_graphs)


@pytest.mark.parametrize("late", LATE)
def test_a_late_stream_changes_nothing_where_unchanged_weights_stay(monkeypatch, late):
    change_costs(monkeypatch.setattr, compared_bytes=0)
    compare(lambda model: fxdp.parallelize(model, CARDS), late, None, lambda: hold_up(monkeypatch, late))


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("late", LATE)
def test_a_late_stream_changes_nothing_between_two_nets(monkeypatch, all_lazy, late, side):
    def make_net(model):
        return nn.Sequential(fxdp.parallelize(model[:6], CARDS), fxdp.parallelize(model[6:], CARDS))

    net = compare(make_net, late, torch.cuda.Stream() if side else None, lambda: hold_up(monkeypatch, late))
    assert all(fxdp.report(part).graph_replays for part in net)


@pytest.mark.parametrize("options", [{"cuda_graphs": False}, {"capture": "eager"}], ids=["ungraphed", "replica form"])
def test_without_graphs_on_a_late_side_stream(options):
    compare(lambda model: fxdp.parallelize(model, CARDS, **options), "caller", torch.cuda.Stream(), lambda: None)


@pytest.mark.parametrize(
    ("owner", "wait", "late"),
    [
        (ReplicaStream, "join", "other replicas"),
        (ReplicaStream, "_start", "caller"),
        (TransferStreams, "open", "caller"),
        (TransferStreams, "close", "inbound"),
    ],
)
def test_the_delays_expose_a_missing_wait(monkeypatch, owner, wait, late):
    """On one card, since a copy between two without peer access may do the waiting itself."""

    def remove_the_wait():
        monkeypatch.setattr(owner, wait, lambda self: None)
        hold_up(monkeypatch, late)

    with pytest.raises(AssertionError, match="not close"):
        compare(lambda model: fxdp.parallelize(model, [0] * len(CARDS)), late, None, remove_the_wait)


def test_graphs_survive_the_freeing_of_cublas_workspaces():
    """``torch.compile(mode="reduce-overhead")`` frees them all. A product this long uses its workspace."""
    model = nn.Linear(2**17, 16, device="cuda", dtype=torch.float16)
    net, x = fxdp.parallelize(model, CARDS), torch.randn(48, 2**17, device="cuda", dtype=torch.float16)
    for _ in range(3):
        net(x).sum().backward()
    streams = {stream.handle.cuda_stream for stream in net._dispatcher._resources.graphs._pool.streams.values()}

    def held():
        return {part["address"] for part in torch.cuda.memory_snapshot() if part["stream"] in streams}

    torch.cuda.empty_cache()
    before = held()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert held() == before
    assert_same(net(x), model(x), tolerance=1e-2)
