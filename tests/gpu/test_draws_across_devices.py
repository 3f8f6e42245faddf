"""Random numbers in a model that is replayed across devices. A device draws only in a CUDA graph of its own."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream
from tests.support.cards import TWO
from tests.support.parity import assert_same, model_of

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.filterwarnings("error::fxdp.FxdpWarning"),
]

STEPS = 4


def attention(x):
    heads = x.view(-1, 1, 4, 16)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).flatten(1)


NOISES = {
    "dropout": F.dropout,
    "fused attention": attention,
    "stochastic depth": lambda x: x + x.sin() * x.new_empty(len(x), 1).bernoulli_(0.5),
}


def train(noise, **options):
    """Each step's output and input gradient, for the same batch. The last gradient is checked against a rerun's."""

    def forward(self, x):
        for norm in self.norms:
            x = noise(norm(x))
        return x

    torch.manual_seed(0)
    model = model_of(forward, norms=lambda _: nn.ModuleList(nn.BatchNorm1d(64) for _ in range(3)))("cuda")
    net, found = fxdp.parallelize(model, TWO, **options), []
    x = torch.randn(16, 64, device="cuda").repeat(2, 1).requires_grad_()  # the shards are equal
    for step in range(STEPS):
        loss = (output := net(x)).sin().sum()
        rerun = torch.autograd.grad(loss, x, create_graph=True) if step == STEPS - 1 else None
        found.append((output.detach(), *torch.autograd.grad(loss, x)))
    assert_same(rerun[0].detach(), found[-1][1], tolerance=1e-3)
    return found, fxdp.report(net).graph_replays


@pytest.mark.parametrize("name", NOISES)
def test_draws_differ_between_devices_and_steps_and_a_rerun_repeats_them(name):
    found, replays = train(NOISES[name])
    assert replays == 2 * (STEPS - 1) - 1  # the first backward that leaves the weights out is recomputed
    shards = torch.stack([shard.flatten() for output, _ in found for shard in output.chunk(2)])
    assert torch.pdist(shards).min() > 0.1


@pytest.mark.parametrize("late", TWO)
def test_a_late_device_changes_no_draw(monkeypatch, late):
    expected, launching = train(F.dropout), ReplicaStream.launching

    @contextmanager
    def launching_late(stream):
        with launching(stream):
            if stream.device.index == late:
                torch.cuda._sleep(20_000_000)
            yield

    monkeypatch.setattr(ReplicaStream, "launching", launching_late)
    assert_same(train(F.dropout), expected)


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-9 * torch.rand_like(grad)


def test_a_backward_that_draws_gives_the_right_result():
    with pytest.warns(fxdp.FxdpWarning, match="could not capture.*draws random numbers"):
        found, _ = train(NoisyBackward.apply)
    assert_same(found, train(torch.clone)[0], tolerance=1e-3)
