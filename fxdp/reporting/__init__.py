"""What fxdp did to a model, as data and as a table."""

from fxdp.reporting.report import Report, Row

__all__ = ["Report", "Row"]
