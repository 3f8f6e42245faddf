"""Why a call was not captured, in the user's terms."""

import re

import torch

from fxdp import _torch
from fxdp.capture.inputs import FixedBatchSize
from fxdp.errors import CaptureError, FxdpError
from fxdp.passes.criterion import CRITERION_FRAME
from fxdp.passes.program import user_line

CHANGE_THE_CODE = "Change that code"
_NEW_WEIGHT = r"Parameter\(\)` constructor"


class Uncaptured(CaptureError):
    """Tracing failed. None of the user's code has had any effect yet.

    Attributes:
        fix: What would let the call be captured.
        mixes_devices: Whether an operator was given tensors on several devices.
        sets_up: Whether the code took a lock or made a weight, as it does to set itself up on first use.
        ties_batch_size: Whether the graph holds for this batch size only.
        in_model: Whether the cause is known to lie outside the criterion.
    """

    fix = CHANGE_THE_CODE
    mixes_devices = sets_up = ties_batch_size = False
    in_model = True


class Incompatible(Uncaptured):
    """fxdp and this torch do not work together."""

    fix = _torch.OTHER_VERSIONS


class SwitchedOff(Uncaptured):
    """Dynamo may trace the next call again."""

    fix = "Make the call without that"

    def __init__(self) -> None:
        super().__init__(
            f"tracing is off in torch {torch.__version__}, as it is under a dispatch mode, "
            "torch.compiler.set_stance, TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE"
        )


def incompatible(subject: str, cause: BaseException) -> Incompatible:
    headline = str(cause).strip().partition("\n")[0]
    return Incompatible(f"{subject} on torch {torch.__version__} ({type(cause).__name__}: {headline:.200})")


def explain(error: Exception) -> Uncaptured:
    """``error`` came out of Dynamo, or out of the passes by way of it."""
    cause = getattr(error, "inner_exception", error)
    text = str(cause)
    _, _, stack = text.partition("from user code:")
    failure: Uncaptured
    if type(cause).__name__.startswith("InternalTorchDynamo"):
        failure = incompatible("TorchDynamo failed", cause)
    elif cause is not error and not isinstance(cause, FxdpError):
        failure = incompatible("fxdp's compiler failed", cause)
    else:
        line = None if isinstance(cause, CaptureError) else user_line(stack)
        failure = Uncaptured((_headline(text) or type(cause).__name__) + (f" ({line})" if line else ""))
    failure.mixes_devices = bool(re.search("different devices|same device|expected device|Device Propagation", text))
    failure.sets_up = bool(re.search(rf"`R?lock` context manager|_thread\.R?lock|{_NEW_WEIGHT}", text, re.IGNORECASE))
    failure.ties_batch_size = isinstance(cause, FixedBatchSize)
    failure.in_model = bool(stack) and CRITERION_FRAME not in stack
    return failure


def _headline(text: str) -> str:
    headline = text.strip().partition("\n")[0]
    if detail := re.search(r"got (\w+\(.{,200})", text):  # the operator's own complaint
        return detail[1]
    if re.search(_NEW_WEIGHT, text):
        return "forward makes a new parameter"
    if "data-dependent" in text.lower():
        return "a branch, loop or size depends on the values in a tensor"
    if headline.startswith(("Unsupported", "Attempted", "Failed")) and (
        detail := re.search("Explanation: (.{,160})", text)
    ):
        return detail[1].partition(". ")[0].rstrip(".").replace("Dynamo does not know how to", "Dynamo cannot")
    return headline
