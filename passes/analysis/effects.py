"""What a program does besides computing its results."""

from dataclasses import dataclass

from torch import fx, nn

from fxdp.passes.analysis.facts import DeclaredOp
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program


@dataclass(frozen=True)
class Effects:
    """The side effects of a program, and what they demand of its caller.

    Attributes:
        written: The inputs that it changes in place.
        draws: Whether it draws random numbers.
        are_late: Whether it has an effect after its last operation that autograd follows.
        needs_rollback: Whether an operator may raise, and the model would then be left otherwise than on one device.
        depends_on_split: Whether it has a BatchNorm that must not run as plain Python, however little work it is.
    """

    written: list[fx.Node]
    draws: bool
    are_late: bool
    needs_rollback: bool
    depends_on_split: bool


def find_effects(program: Program) -> Effects:
    traces = program.analysis.traces
    written = list(filter(program.analysis.is_changed, program.examples))
    storages = {traces[node].result.storage for node in written}
    writes_late = False
    for node in program.graph.nodes:
        is_followed = bool(traces[node].ops) and traces[node].requires_grad
        writes_late = not is_followed and (writes_late or not storages.isdisjoint(traces[node].written))
    # A failure in a CUDA kernel ends all use of the GPU, so only what waits for the device can raise there.
    may_raise = (
        program.devices[0].type != "cuda"
        or any(Meta(node).assertion or traces[node].needs_host for node in traces)
        or any(isinstance(program.examples[node], nn.Parameter) for node in written)  # for running out of memory
    )
    # Its message gives the number of the matrix, which must be that in the whole batch.
    names_row = any(op.name == "_linalg_check_errors" for trace in traces.values() for op in trace.ops)
    # Declared code may return other shapes than its probe did, and the call is then made again as plain Python.
    is_probed = any(isinstance(op, DeclaredOp) and not op.call.behaviour.fake for t in traces.values() for op in t.ops)
    return Effects(
        written,
        any(trace.draws for trace in traces.values()),
        program.has_side_effects or writes_late,
        is_probed or (may_raise and bool(written or program.has_side_effects or program.has_handlers or names_row)),
        bool(program.analysis.shard_statistics) or any(Meta(node).across_processes for node in traces),
    )
