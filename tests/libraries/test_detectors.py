"""The loops over images in torchvision's detectors give one device's result, with less waiting."""

import threading

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.forms.islands.scope import Scope
from fxdp.runtime.background import Background, Pending, finished
from tests.support.costs import SPREAD_ALL, change_costs
from tests.support.parity import assert_trains_like_one_device, model_of

detection = pytest.importorskip("torchvision.models.detection")
ops = pytest.importorskip("torchvision.ops")


def trains(forward, devices, batch, **members):
    def opened(self, x):
        return x.sum().item() and forward(self, x)

    return assert_trains_like_one_device(model_of(opened, **members), devices, batch, rows=(5, 5), capture="auto")


def box_pairs(rows):
    return (torch.rand(rows, 12, 4).cumsum(2) * 9,)


def proposal_network(_):
    counts = {"training": 9, "testing": 9}, {"training": 4, "testing": 4}
    return detection.rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 4, 0.5, *counts, 0.3)


def proposals(self, x):
    found = self.rpn.filter_proposals(x, self.a(x)[..., 0], [(30, 30)] * len(x), [8, 4])
    assert {type(tensor) for tensors in found for tensor in tensors} == {torch.Tensor}
    return self.b(torch.cat(found[0])), found


@pytest.fixture
def suppressions(monkeypatch):
    """The threads that have suppressed boxes. Any number of them is worth another thread."""
    change_costs(monkeypatch.setattr, background_boxes=0, **SPREAD_ALL)
    threads, check = [], ops.boxes._assert_has_ops
    monkeypatch.setattr(ops.boxes, "_assert_has_ops", lambda: threads.append(threading.current_thread()) or check())
    return threads


def test_proposals_are_suppressed_while_the_next_image_is_prepared(graph_devices, suppressions):
    trains(proposals, graph_devices, box_pairs, rpn=proposal_network)
    others = [thread for thread in suppressions if thread is not threading.current_thread()]
    assert len(others) == len(suppressions) // 2 == 10 and not any(thread.is_alive() for thread in others)


def test_the_scripts_own_suppression_gets_real_tensors(devices, suppressions, monkeypatch):
    def own(boxes, scores, levels, threshold):
        kept = ops.nms(boxes, scores, threshold)
        assert type(kept) is torch.Tensor
        return kept

    monkeypatch.setattr(ops.boxes, "batched_nms", own)
    trains(proposals, devices, box_pairs, rpn=proposal_network)


def test_a_pending_tensor_waits_for_any_use_but_indexing():
    go = threading.Event()
    with Background(torch.device("cpu"), 2) as background:
        order = background.submit(lambda: torch.tensor([2, 0, 1]) * go.wait(9))
        picked = torch.tensor([5, 6, 7])[order[:2]]
        assert type(picked) is Pending
        go.set()
        assert (len(order), (order + 1).tolist(), finished([picked])[0].tolist()) == (3, [3, 1, 2], [7, 5])
        with pytest.raises(RuntimeError, match="size"):
            finished(background.submit(torch.add, torch.ones(2), torch.ones(3)))


@pytest.mark.parametrize("counts", [[1, 0, 3, 2, 1], [0] * 5], ids=["boxes", "none"])
def test_retinanets_loss_is_taken_where_the_logits_lie(devices, all_lazy, counts):
    def forward(self, x):
        labels = [torch.arange(count, device=x.device) for count in counts]
        matches = [torch.arange(12, device=x.device) % (count + 2) - 2 for count in counts]
        logits = self.wide(x)
        virtual.traffic.clear()
        loss = self.head.compute_loss([{"labels": own} for own in labels], {"cls_logits": logits}, matches)
        assert virtual.traffic[0] < logits[0].nbytes
        return loss

    head = detection.retinanet.RetinaNetClassificationHead(1, 1, 1)
    trains(forward, devices, box_pairs, wide=lambda _: nn.Linear(4, 50), head=lambda _: head.requires_grad_(False))


def test_the_helpers_for_boxes_are_not_intercepted(devices, monkeypatch):
    seen, intercept = [], Scope._intercept
    monkeypatch.setattr(Scope, "_intercept", lambda *args: seen.append(args[1]) or intercept(*args))
    trains(lambda self, x: ops.box_iou(self.a(x)[0].exp().cumsum(1), x[1]).sin(), devices, box_pairs)
    assert torch.Tensor.sin in seen and torch.Tensor.clamp not in seen


def test_a_helper_still_gets_an_operand_from_the_cpu(devices):
    model = model_of(lambda self, x: x.sum().item() and ops.box_iou(self.a(x)[0], self.anchors))(devices[0])
    model.anchors, x = box_pairs(1)[0][0], box_pairs(4)[0].to(devices[0])
    expected = ops.box_iou(model.a(x)[0], model.anchors.to(devices[0]))
    torch.testing.assert_close(fxdp.parallelize(model, devices)(x).cpu(), expected.cpu(), equal_nan=True)


def test_a_helper_is_traced_within_an_island(devices):
    def overlaps(self, x):
        return self.a(x) * ops.box_iou(x, x.new_tensor([[0, 0, 9, 9]]))

    part = lambda model: model_of(overlaps)(devices[0])  # noqa: E731
    net = trains(lambda self, x: self.part(x[:, 0]), devices, box_pairs, part=part)
    assert [row.location for row in fxdp.report(net).rows if row.done.startswith("an island")] == ["part"]
