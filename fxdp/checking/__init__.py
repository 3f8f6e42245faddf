"""`check`, which compares a parallel module with the same model on one device."""

from fxdp.checking.procedure import check
from fxdp.checking.result import CheckResult

__all__ = ["CheckResult", "check"]
