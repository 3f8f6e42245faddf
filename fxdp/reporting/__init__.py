"""What fxdp did to a model, as data and as a table."""

from fxdp.reporting.report import Form, Report, Verdict
from fxdp.reporting.rows import Row

__all__ = ["Form", "Report", "Row", "Verdict"]
