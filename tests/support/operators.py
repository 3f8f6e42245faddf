"""Trying an operator that spreads itself, without a net around it."""

from fxdp.costs import cost_model
from fxdp.runtime.copies.record import CopyRecord, run_recording_copies


def call_alone(run, split, inputs):
    """Return ``run()``, a list of tensors. Its copies of ``inputs`` and of its results are recorded as in a net."""
    record = CopyRecord(split.devices, cost_model(split.devices[0]), is_opened=False)
    return run_recording_copies(run, inputs, record, split.conditions)
