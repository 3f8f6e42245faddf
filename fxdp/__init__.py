"""fxdp: a compile-time replacement for ``torch.nn.DataParallel``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxdp.errors import CaptureError, FxdpError, FxdpWarning

if TYPE_CHECKING:
    from fxdp.api import parallelize, report
    from fxdp.checking import CheckResult, check
    from fxdp.lowering import lower
    from fxdp.module import ParallelModule
    from fxdp.reporting import Report
    from fxdp.virtual import virtual_devices

__version__ = "0.1.0"
__all__ = [
    "CaptureError",
    "CheckResult",
    "FxdpError",
    "FxdpWarning",
    "ParallelModule",
    "Report",
    "check",
    "lower",
    "parallelize",
    "report",
    "virtual_devices",
]

# Loaded on first use, so that the command line can hide the GPUs before torch is imported.
_HOMES = {
    "CheckResult": "fxdp.checking",
    "ParallelModule": "fxdp.module",
    "Report": "fxdp.reporting",
    "check": "fxdp.checking",
    "lower": "fxdp.lowering",
    "parallelize": "fxdp.api",
    "report": "fxdp.api",
    "virtual_devices": "fxdp.virtual",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxdp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
