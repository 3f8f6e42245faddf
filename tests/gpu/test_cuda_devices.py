"""What shows only with real streams and allocators: on two cards where there are two."""

import functools
import os
import subprocess
import sys

import pytest
import torch

import fxdp
from fxdp.devices.links import copy_into, send
from tests.support import ROOT
from tests.support.cards import CARDS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


TRAINING = """
import copy, torch, fxdp
from torch import nn

class Shifted(nn.Sequential):
    def forward(self, x, shift):
        return self[1](self[0](x) + shift)

cards = {cards}
model = Shifted(nn.Linear(4, 4), nn.Linear(4, 7)).cuda()
twin = copy.deepcopy(model)
net = {wrap}
shift = torch.zeros(1, 4, device="cuda", requires_grad=True)
for _ in range(4):
    x = torch.randn(9, 4, device="cuda", requires_grad=True)
    for module in (net, twin):
        module(x, shift).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad, rtol=1e-3, atol=1e-3)
print(fxdp.report(net).graph_replays)
"""


def run_cleanly(wrap, **environment):
    """In a process of its own, since torch gives some warnings only once. Returns the number of replays."""
    script = TRAINING.format(cards=sorted(set(CARDS)) if len(set(CARDS)) > 1 else CARDS, wrap=wrap)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return int(done.stdout.split()[-1])


@pytest.mark.parametrize(
    "wrap",
    [
        "fxdp.parallelize(model, cards)",
        "fxdp.parallelize(model, cards, capture='eager')",
        "fxdp.DataParallel(model, cards)",
    ],
    ids=["graph", "replica", "drop-in"],
)
def test_training_gives_no_warning(wrap):
    assert (run_cleanly(wrap) > 0) == ("eager" not in wrap)


@pytest.mark.filterwarnings("error::UserWarning", "error::fxdp.FxdpWarning")
def test_batchnorm_on_an_input_with_a_gradient_gives_no_warning(request):
    request.addfinalizer(functools.partial(torch.set_warn_always, torch.is_warn_always_enabled()))
    torch.set_warn_always(True)
    net = fxdp.parallelize(torch.nn.BatchNorm1d(8).cuda(), CARDS)
    for _ in range(3):
        net(torch.randn(12, 8, device="cuda", requires_grad=True)).sin().sum().backward()
    assert fxdp.report(net).graph_replays == 2 * 2


@pytest.mark.skipif("SPLIT_CARD" in os.environ, reason="the split card has one memory pool for all its devices")
def test_the_cuda_malloc_async_allocator_does_without_graphs():
    settings = dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "backend:cudaMallocAsync")
    assert run_cleanly("fxdp.parallelize(model, cards)", **settings) == 0


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_batch_on_the_host_does_not_wait_for_queued_kernels(is_pinned):
    device = torch.device("cuda", CARDS[1])
    batch = torch.arange(2.0**18, pin_memory=is_pinned)
    expected, static = batch.clone(), torch.empty_like(batch, device=device)
    with torch.cuda.device(device):
        for _ in range(2):  # the first time, allocating may wait for the device
            batch.copy_(expected)
            sent = None
            torch.cuda.synchronize()
            torch.cuda._sleep(2 * 10**9)
            sent = send(batch, device)
            copy_into(static, batch)
            is_busy = not torch.cuda.current_stream().query()
            batch.zero_()  # as a loader that reuses its buffer does
            send(batch, device)  # which must not take the memory that `copy_into` has yet to read
    assert is_busy
    assert torch.equal(sent.cpu(), expected) and torch.equal(static.cpu(), expected)
