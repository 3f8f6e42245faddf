"""fxdp: a compile-time replacement for ``torch.nn.DataParallel``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxdp.errors import CaptureError, FxdpError, FxdpWarning

if TYPE_CHECKING:
    from fxdp.api import parallelize, parallelize_, release, report
    from fxdp.checking import CheckResult, check
    from fxdp.compat.encoding import DataParallelCriterion, DataParallelModel, allreduce
    from fxdp.compat.gathering import gather
    from fxdp.compat.parallel import DataParallel, data_parallel
    from fxdp.compat.replicas import parallel_apply, replicate
    from fxdp.compat.scattering import scatter
    from fxdp.declared.registry import per_sample
    from fxdp.integrations.transformers import parallel_trainer
    from fxdp.lowering import lower
    from fxdp.module import ParallelModule
    from fxdp.reporting import Report
    from fxdp.virtual import virtual_devices

__version__ = "0.1.0"
__all__ = [
    "CaptureError",
    "CheckResult",
    "DataParallel",
    "DataParallelCriterion",
    "DataParallelModel",
    "FxdpError",
    "FxdpWarning",
    "ParallelModule",
    "Report",
    "allreduce",
    "check",
    "data_parallel",
    "gather",
    "lower",
    "parallel_apply",
    "parallel_trainer",
    "parallelize",
    "parallelize_",
    "per_sample",
    "release",
    "replicate",
    "report",
    "scatter",
    "virtual_devices",
]

# Loaded on first use, so that the command line can hide the GPUs before torch is imported.
_HOMES = {
    "CheckResult": "fxdp.checking",
    "DataParallel": "fxdp.compat.parallel",
    "DataParallelCriterion": "fxdp.compat.encoding",
    "DataParallelModel": "fxdp.compat.encoding",
    "ParallelModule": "fxdp.module",
    "Report": "fxdp.reporting",
    "allreduce": "fxdp.compat.encoding",
    "check": "fxdp.checking",
    "data_parallel": "fxdp.compat.parallel",
    "gather": "fxdp.compat.gathering",
    "lower": "fxdp.lowering",
    "parallel_apply": "fxdp.compat.replicas",
    "parallel_trainer": "fxdp.integrations.transformers",
    "parallelize": "fxdp.api",
    "parallelize_": "fxdp.api",
    "per_sample": "fxdp.declared.registry",
    "release": "fxdp.api",
    "replicate": "fxdp.compat.replicas",
    "report": "fxdp.api",
    "scatter": "fxdp.compat.scattering",
    "virtual_devices": "fxdp.virtual",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxdp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
