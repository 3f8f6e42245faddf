"""Why a call was not captured, in the user's terms."""

import re

import torch

from fxdp import _torch
from fxdp.capture.observer import BLOCK_HAS_EFFECTS, FixedBatchSize, TraceObserver
from fxdp.errors import CaptureError, FxdpError
from fxdp.passes.program import user_line

CHANGE_THE_CODE = "Change that code"
FOLLOWS_DATA = "a branch, loop or size depends on the values in a tensor"
_NEW_WEIGHT = r"Parameter\(\)` constructor"
_LOCK = r"`R?lock` context manager|_thread\.R?lock"
# By a pattern in Dynamo's complaint.
_CAUSES = {
    _NEW_WEIGHT: "forward makes a new parameter",
    _LOCK: "the code takes a lock",
    "data.dependent": FOLLOWS_DATA,
    "numpy": "the code uses NumPy",
    "HigherOrderOperator: Mutating|HOP: Unsafe side effect": BLOCK_HAS_EFFECTS,
    "builtin operator `setattr`": "the code sets an attribute of a class, or of an object that cannot be traced",
    "Observed exception": "the code raises an exception",
}


class Uncaptured(CaptureError):
    """Tracing failed. None of the user's code has had any effect yet.

    Attributes:
        fix: What would let the call be captured.
        mixes_devices: Whether an operator was given tensors on several devices.
        sets_up: Whether the code took a lock or made a weight, as it does to set itself up on first use.
        ties_batch_size: Whether the graph holds for this batch size only.
        follows_data: Whether the code depends on a tensor's values, wherever the batch lies.
        calls_native_code: Whether the code calls a compiled function that may take a tensor's address.
        in_model: Whether the cause is known to lie outside the criterion.
        subclasses: The tensor subclasses in the trace, whose ``__torch_function__`` may be the cause.
    """

    fix = CHANGE_THE_CODE
    mixes_devices = sets_up = ties_batch_size = follows_data = calls_native_code = False
    in_model = True
    subclasses: frozenset[type] = frozenset()


class Incompatible(Uncaptured):
    """fxdp and this torch do not work together."""

    fix = "Use a later fxdp or another torch"


class SwitchedOff(Uncaptured):
    """Tracing is off in torch. Dynamo may trace the next call again."""

    fix = "Make the call without that"

    def __init__(self) -> None:
        super().__init__(
            f"tracing is off in torch {torch.__version__}, as it is under a dispatch mode, "
            "torch.compiler.set_stance, TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE"
        )


def _incompatible(subject: str, cause: BaseException) -> Incompatible:
    headline = str(cause).strip().partition("\n")[0]
    return Incompatible(f"{subject} on torch {torch.__version__} ({type(cause).__name__}: {headline:.200})")


def explain(error: Exception, observer: TraceObserver) -> Uncaptured:
    """The failure to report for an ``error`` from Dynamo, or from the passes by way of it."""
    error = observer.refusal or error
    cause = _torch.backend_error(error) or error
    text = str(cause)
    line = user_line(text.partition("from user code:")[2])
    failure: Uncaptured
    if isinstance(cause, FxdpError):
        failure = Uncaptured(text.partition("\n")[0])
    elif cause is not error:
        failure = _incompatible("fxdp's compiler failed", cause)
    elif _torch.is_internal_error(cause) and not line:
        failure = _incompatible("TorchDynamo failed", cause)
    else:
        failure = Uncaptured(_in_plain_words(text, observer.failed_call) + (f" ({line})" if line else ""))
    failure.mixes_devices = bool(re.search("different devices|same device|expected device|Device Propagation", text))
    failure.sets_up = bool(re.search(f"{_LOCK}|{_NEW_WEIGHT}", text, re.IGNORECASE))
    failure.ties_batch_size = isinstance(cause, FixedBatchSize)
    failure.follows_data = str(failure).startswith(FOLLOWS_DATA)
    failure.calls_native_code = observer.calls_native_code
    failure.in_model = observer.is_in_model or not observer.has_started
    if observer.has_started and not (failure.mixes_devices or failure.ties_batch_size):
        failure.subclasses = frozenset(observer.subclasses.seen)
    return failure


def _in_plain_words(text: str, failed_call: str) -> str:
    complaint = text.partition("from user code:")[0].partition("Hint:")[0]
    for pattern, words in _CAUSES.items():
        if re.search(pattern, complaint, re.IGNORECASE):
            return words
    if detail := re.search(r"got (\w+\(.{,200})", text):  # the operator's own complaint
        return detail[1]
    return f"a call of {failed_call} cannot be traced" if failed_call else "the code cannot be traced"
