"""An operator that follows "Copies, and adding an operator that makes its own" in docs/architecture.md."""

import pytest
import torch

from fxdp.runtime.copies.refresh import call_on_copies
from fxdp.runtime.shards import Split
from tests.support.operators import call_alone
from tests.support.parity import assert_same

LENGTHS = [2, 4, 1]


def kernel(x, weight):
    """Its backward reads its input, its weight and its result."""
    return (x.square() @ weight.square()).exp()


def spread_reversed(split, x, weight):
    """Deal the rows to the devices in reverse order."""
    parts = split.scatter_by(x, lambda whole: whole.flip(0).split(split.sizes))
    return split.gather([kernel(*own) for own in zip(parts, split.replicate(weight), strict=True)])


def pooled(x, lengths, weight):
    """Sum each segment of rows. Its backward too reads its input, its weight and its result."""
    return torch.stack([segment.sum(0) for segment in (x.square() @ weight).split(lengths)]).tanh()


def spread_segments(split, x, weight):
    """Give each device one segment, for a kernel that wants a transposed copy of the weight."""

    def on_replica(part, own):
        run = lambda copies: [pooled(part, [len(part)], *copies)]  # noqa: E731
        return call_on_copies(run, [own], lambda sources: [sources[0].t().contiguous()])[0]

    parts = split.scatter_by(x, lambda whole: whole.split(LENGTHS))
    return split.gather(list(map(on_replica, parts, split.replicate(weight))))


@pytest.mark.parametrize("edited", ["x", "weight", "result"])
@pytest.mark.parametrize(
    ("spread", "plain", "rows", "shape"),
    [
        (spread_reversed, lambda x, weight: (x.square().flip(0) @ weight.square()).exp(), 7, (3, 2)),
        (spread_segments, lambda x, weight: pooled(x, LENGTHS, weight.t()), 3, (2, 3)),
        (spread_segments, lambda x, weight: pooled(x, LENGTHS, weight.t()), 3, (3, 3)),
    ],
    ids=["reversed", "segments", "segments with a square weight"],
)
def test_backward_sees_an_edit_through_data(devices, spread, plain, rows, shape, edited):
    split, found = Split.of(rows, devices, [1] * len(devices)), []
    for call in (lambda *inputs: call_alone(lambda: [spread(split, *inputs)], split, inputs)[0], plain):
        torch.manual_seed(0)
        x, weight = (torch.rand(*own).to(devices[0]).requires_grad_() for own in [(7, 3), shape])
        result = call(x, weight)
        {"x": x, "weight": weight, "result": result}[edited].data.mul_(0.5)
        result.sum().backward()
        found.append([result, x.grad, weight.grad])
    assert_same(*found)
