"""One device beside the parallel program."""

from fxdp.checking.procedure import check
from fxdp.checking.result import CheckResult

__all__ = ["CheckResult", "check"]
