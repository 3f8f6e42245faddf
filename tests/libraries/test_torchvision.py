"""torchvision's deformable convolution is spread, and gives one device's result."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from tests.support.parity import assert_trains_like_one_device, model_of

ops = pytest.importorskip("torchvision.ops")


@pytest.mark.parametrize("form", ["graph", "islands"])
def test_deformable_convolution(devices, form):
    """The graph has a mask. Without one, torchvision passes a stand-in that has a row for each sample."""

    def forward(self, x):
        shifts = self.shifts(x if form == "graph" or x.sum().item() < 1e9 else -x)
        mask = shifts[:, :9].sigmoid() if form == "graph" else None
        return ops.deform_conv2d(x, shifts, self.conv.weight, self.conv.bias, padding=1, mask=mask).mean((2, 3))

    def call(net, model, x):
        virtual.traffic.clear()
        result = net(x)
        assert form == "islands" or virtual.traffic[0] < x.nbytes  # nothing but the result is gathered
        return result

    build = model_of(forward, shifts=lambda _: nn.Conv2d(2, 18, 3, padding=1), conv=lambda _: nn.Conv2d(2, 4, 3))
    images = lambda rows: (torch.randn(rows, 2, 6, 6),)  # noqa: E731
    report = fxdp.report(assert_trains_like_one_device(build, devices, images, rows=(7, 6), capture="auto", call=call))
    assert (report.form, report.spread) == (form, 1)
    (done,) = (row.done for row in report.rows if "deform_conv2d" in row.location + row.found)
    assert done in ("runs as it is on each shard", "an island: spread over the devices")
