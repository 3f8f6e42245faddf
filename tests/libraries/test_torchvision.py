"""torchvision's deformable convolution and its pooling of boxes are spread, and give one device's result."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.runtime.lazy.tensor import split_axis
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


@pytest.mark.parametrize("images", [[0, 0, 1, 5, 6, 6], [4], [6, 0, 3]], ids=["sorted", "one box", "unsorted"])
@pytest.mark.parametrize("place", ["model", "script"])
def test_boxes_are_pooled_where_their_images_lie(devices, all_lazy, images, place):
    def pooled(features):
        corners = torch.arange(4.0 * len(images)).view(-1, 4).remainder(7).cumsum(1)
        boxes = torch.cat([torch.tensor(images)[:, None], corners], 1).to(features.device)
        result = ops.roi_align(features, boxes, 2, sampling_ratio=2)
        boxes.data[:, 1:] += 0.5  # which backward reads
        assert (split_axis(features) == 0) == (type(features) is not torch.Tensor and images == sorted(images))
        return result

    def forward(self, x):
        return self.conv(x) if place == "script" else x.sum().item() and pooled(self.conv(x))

    def call(net, model, x):
        return pooled(net(x)) if place == "script" else net(x)

    build, batch = model_of(forward, conv=lambda _: nn.Conv2d(1, 4, 1)), lambda rows: (torch.randn(rows, 1, 16, 16),)
    assert_trains_like_one_device(build, devices, batch, rows=(7, 7), capture="auto", call=call)
