"""Choosing the one change that would spread a model best."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from fxdp.reporting.rows import Row, is_obstacle

if TYPE_CHECKING:
    from fxdp.reporting.report import Report

NO_CALL = "no batch has been split yet"
WELL_SPREAD = 0.9

_LARGER_BATCH = "use a larger batch"
_KEPT_SHARE = re.compile(r"keeps (\d+)% ")

# By a pattern in the reason why work ran on one device.
_FOR_ONE_DEVICE = {
    "has a single row|too few rows|launches of several shards": _LARGER_BATCH,
    "may have asked for their gradients": "return no hidden states and no cache, as under use_cache=False",
    "without an operation on the whole batch between": "pass pipeline=False, if the model fits one device",
    "too little work to pay for spreading": f"{_LARGER_BATCH}, as the layers have too little work to pay for spreading",
    "decoding steps have too little work": "nothing, as one device decodes a batch of this size faster",
    "no argument holds a batch": "pass the batch as a tensor, or say in in_dims where it is",
    "is still uninitialized": "call the net again. If the lazy layer is never used, remove it",
    "sets itself up": "nothing, if only the first call sets the model up",
    "needs a graph of its own": "avoid this batch size, as drop_last=True does for the last batch",
    "torch.func transform": "take gradients with torch.autograd instead of torch.func",
    "tracing is off": "make the call with tracing switched on",
    "no operation treats the samples apart": "if the batch is not on the first axis, name its axis with dim or in_dims",
    "the model is on ": "move the model back to its first device",
}
# The same for a model on several devices, where these come first.
_FOR_A_PIPELINE = {
    "decoding steps have too little work": "nothing, as shards would not make decoding faster",
    "within a checkpoint": "checkpoint the model's layers, and not the whole call",
}
# By a pattern in the reason why a module was not captured.
_FOR_CAPTURE = {
    "depends on the values in a tensor": "use torch.where or a mask in place of the branch, loop or size",
    "ties the batch size": "use tensor operations in place of the code that needs a fixed batch size",
    "keeps needing new traces": "keep the value that changes from call to call in a tensor",
    "uses NumPy": "use torch in place of NumPy",
}
_CANNOT_BE_ONE_GRAPH = "is a loop|PackedSequence|another method called|a list of samples|has a single row"


def advise(report: "Report", usual_obstacle: str | None) -> str:
    """What to change first; empty before any call.

    Args:
        usual_obstacle: Why most calls of the run were on one device, if they were.
    """
    if report.reason == NO_CALL:
        return ""
    if len(report.devices) < 2:
        return "give fxdp more than one device"
    if report.uncounted:
        return f"if {report.uncounted[0]} treats samples apart, declare that with fxdp.per_sample"
    if usual_obstacle and report.form != "single":
        usual_change = _for_one_device(report, usual_obstacle) or "remove the cause"
        return f"{usual_change}. Most calls ran on one device{' at a time' * report.is_pipeline}: {usual_obstacle}"
    if report.form == "single" and 2 * report.calls["single"] < sum(report.calls.values()):
        return "nothing for this call, as most calls were spread"
    if report.form == "replica":
        is_asked_for = report.reason == 'capture="eager"'
        return 'remove capture="eager", unless your Python must run once per shard' if is_asked_for else "nothing"
    if report.form == "single" and (change := _for_one_device(report, report.reason)):
        return change
    if report.form == "single" and report.is_pipeline:
        return _for_capture(report.reason)
    if report.spread is None:  # only a call finds the islands of a model that was traced in advance
        return ""
    if report.form == "single" or report.spread < WELL_SPREAD:
        return _for_unspread_work(report)
    if report.form == "islands" and not re.search(_CANNOT_BE_ONE_GRAPH, report.reason):
        return f"nothing is needed, but one graph would be faster. For that, {_for_capture(report.reason)}"
    return "nothing"


def _for_one_device(report: "Report", reason: str) -> str | None:
    return _look_up(_FOR_A_PIPELINE if report.is_pipeline else {}, reason) or _look_up(_FOR_ONE_DEVICE, reason)


def _for_unspread_work(report: "Report") -> str:
    obstacles = [row for row in report.rows if is_obstacle(row)]
    heaviest = max(obstacles, key=_kept_share, default=None)
    if heaviest and _kept_share(heaviest):
        return f"rewrite the code at {heaviest.location} so that it treats samples apart. Now it {heaviest.done}"
    kept = Counter(row.found for row in obstacles if row.done == "runs on the first device")
    if kept:
        reason = kept.most_common(1)[0][0]
        return _look_up(_FOR_ONE_DEVICE, reason) or f"remove what keeps a layer on the first device: {reason}"
    # The last module to be opened lies innermost, and its own code is what runs on the first device.
    opened = [row.found for row in obstacles if row.done.startswith("opened")]
    if opened and not re.search(_CANNOT_BE_ONE_GRAPH, opened[-1]):
        return _for_capture(opened[-1])
    if mixing := [row for row in obstacles if row.done.startswith("runs once,")]:
        return f"rewrite the code at {mixing[0].location}, where {mixing[0].found}"
    return "fxdp knows of no change that would spread more"


def _for_capture(reason: str) -> str:
    line = re.search(r"\(([^()]+:\d+)\)", reason)
    if change := _look_up(_FOR_CAPTURE, reason):
        return f"{change} at {line[1]}" if line else change
    return f"change the code at {line[1]}" if line else f"remove the cause: {reason}"


def _kept_share(row: Row) -> int:
    return int(match[1]) if (match := _KEPT_SHARE.match(row.done)) else 0


def _look_up(table: dict[str, str], reason: str) -> str | None:
    return next((change for pattern, change in table.items() if re.search(pattern, reason)), None)
