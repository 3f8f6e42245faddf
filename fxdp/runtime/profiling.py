"""Named ranges for ``torch.profiler``, which cost nothing while no profiler runs.

Open every range of the runtime with `profiled`, so that all their names start with ``fxdp::``.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

from fxdp import _torch

_NO_RANGE = nullcontext()


def profiled(name: str) -> AbstractContextManager:
    """Show the block as ``fxdp::<name>`` in the profiler's table and timeline."""
    return torch.profiler.record_function(f"fxdp::{name}") if _torch.is_profiling() else _NO_RANGE
