"""torchvision's detectors, which spend most of a step in Python that handles one image at a time."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import anchor_utils, retinanet, roi_heads, rpn, transform
from torchvision.ops import boxes, poolers

from fxdp.concurrency.variables import Assigned
from fxdp.costs import cost_model
from fxdp.declared.registry import declaration_of, declare_ordinary, replace
from fxdp.runtime.background import Background, finished
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.lazy.functions import SPREAD_BY_HAND
from fxdp.runtime.lazy.tensor import memory_of, split_axis
from fxdp.runtime.ops.image_losses import mean_over_images
from fxdp.runtime.shards import Shards

_background: ContextVar[Background | None] = ContextVar("background", default=None)


def _is_unchanged(*functions: Any) -> bool:
    """Whether these are torchvision's own. A script may have put others in their place, such as a soft NMS."""
    return all(getattr(own, "__globals__", {}).get("__name__", "").startswith("torchvision.") for own in functions)


# --- Proposals ---

_filter_proposals, _nms = rpn.RegionProposalNetwork.filter_proposals, boxes.nms


def _filter_without_waiting(self: Any, proposals: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Go on to the next image while the boxes of one are suppressed, which is slow but leaves a GPU nearly idle."""
    conditions = Conditions.now([device := proposals.device])
    is_followed = conditions.is_watched or conditions.is_captured or torch.jit.is_tracing()
    if is_followed or not _is_unchanged(boxes.batched_nms, boxes.nms):
        return NotImplemented
    with Background(device, cost_model(device).background_threads) as background, Assigned(_background, background):
        return finished(_filter_proposals(self, proposals, *args, **kwargs))


def _nms_in_background(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    if (background := _background.get()) is None or type(boxes) is not Tensor or type(scores) is not Tensor:
        return NotImplemented
    if len(boxes) < cost_model(boxes.device).background_boxes:
        return NotImplemented
    return background.submit(_nms, boxes, scores, iou_threshold)


# --- RetinaNet's loss ---

_class_loss = retinanet.RetinaNetClassificationHead.compute_loss


def _loss_of_logits(logits: Tensor, head: Any, labels: Shards, matches: Shards) -> Tensor:
    return _class_loss(head, [{"labels": own} for own in labels], {"cls_logits": logits}, matches)


def _class_loss_on_shards(self: Any, targets: Any, head_outputs: Any, matched_idxs: Any) -> Any:
    """Take each image's loss on the device that has its logits. It saves a dozen tensors of their size for backward."""
    logits, labels = head_outputs["cls_logits"], [target["labels"] for target in targets]
    if split_axis(logits) != 0 or not _is_unchanged(retinanet.sigmoid_focal_loss):
        return NotImplemented
    return memory_of(logits).spreader(_loss_of_logits, (logits, self, labels, matched_idxs), {})


# --- Declarations ---


def _declare(declare: Callable, function: Any, *args: Any, **facts: Any) -> None:
    if _is_unchanged(function) and declaration_of(function) is None:
        declare(function, *args, **facts)


_declare(replace, _filter_proposals, _filter_without_waiting, is_traced=True)
_declare(replace, _nms, _nms_in_background, is_traced=True)
_declare(replace, _class_loss, _class_loss_on_shards, is_traced=True)
SPREAD_BY_HAND[_loss_of_logits] = mean_over_images

_helpers = roi_heads.det_utils
for _function in (
    anchor_utils.AnchorGenerator.grid_anchors,
    transform.GeneralizedRCNNTransform.forward,
    boxes.box_iou,
    boxes.clip_boxes_to_image,
    boxes.remove_small_boxes,
    boxes.batched_nms,
    poolers.LevelMapper.__call__,
    _helpers.Matcher.__call__,
    _helpers.BalancedPositiveNegativeSampler.__call__,
    _helpers.BoxCoder.encode_single,
    _helpers.BoxCoder.decode_single,
):
    _declare(declare_ordinary, _function)
