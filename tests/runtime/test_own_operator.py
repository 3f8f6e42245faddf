"""An operator that follows "Copies, and adding an operator that makes its own" in docs/architecture.md."""

import pytest
import torch

from fxdp.costs import cost_model
from fxdp.runtime.copies.record import CopyRecord, run_recording_copies
from fxdp.runtime.shards import Split
from tests.support.parity import assert_same


def kernel(x, weight):
    """Its backward reads its input, its weight and its result."""
    return (x.square() @ weight.square()).exp()


def spread_reversed(split, x, weight):
    """Deal the rows to the devices in reverse order."""
    parts = split.scatter_by(x, lambda whole: whole.flip(0).split(split.sizes))
    return split.gather([kernel(*own) for own in zip(parts, split.replicate(weight), strict=True)])


@pytest.mark.parametrize("edited", ["x", "weight", "result"])
def test_backward_sees_an_edit_through_data(devices, edited):
    def spread(x, weight):
        split, record = Split.of(len(x), devices, [1] * len(devices)), CopyRecord(devices, costs, is_opened=False)
        return run_recording_copies(lambda: [spread_reversed(split, x, weight)], [x, weight], record, split.conditions)

    def on_one_device(x, weight):
        return [(x.square().flip(0) @ weight.square()).exp()]

    costs, found = cost_model(devices[0]), []
    for call in (spread, on_one_device):
        torch.manual_seed(0)
        x, weight = (torch.rand(*shape).to(devices[0]).requires_grad_() for shape in [(7, 3), (3, 2)])
        (result,) = call(x, weight)
        {"x": x, "weight": weight, "result": result}[edited].data.mul_(0.5)
        result.sum().backward()
        found.append([result, x.grad, weight.grad])
    assert_same(*found)
