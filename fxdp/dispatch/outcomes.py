"""Telling the report how each call of one method was served."""

from dataclasses import replace

from torch import nn

from fxdp.forms.islands.record import Record
from fxdp.options import Options
from fxdp.passes.analysis.work import LITTLE_SPREAD
from fxdp.reporting import Row
from fxdp.reporting.outcome import ONE_ROW, Outcome, Warnings
from fxdp.resources import Resources


class Outcomes:
    """Writes the outcomes of one method's calls to the `Resources` that all methods share.

    Attributes:
        where_options_go: A sentence for the messages that name an option, if the method is not ``forward``.
    """

    def __init__(self, model: nn.Module, options: Options, method: str, resources: Resources) -> None:
        self._model, self._options, self._method, self._resources = model, options, method, resources
        self.where_options_go = (
            f"The options of net.run({method!r}) go in parallelize(methods={{{method!r}: {{...}}}})."
        )
        self.warnings = Warnings(f" {self.where_options_go}" if method and options.capture == "eager" else "")

    def show(self, outcome: Outcome) -> None:
        """Make this the program that ``net.code`` and the report describe."""
        if self._method:
            row, rows = Row("run", self._method, "method named in net.run", "takes forward's place"), outcome.rows
            outcome = replace(outcome, rows=lambda: [row, *rows()])
        self._resources.outcome = outcome

    def conclude(self, outcome: Outcome) -> None:
        """Show ``outcome``, and warn if it leaves the other devices idle."""
        self.show(outcome)
        if len(self._options.devices) > 1 and outcome.reason != ONE_ROW:
            self.warnings.about_idle_devices(outcome, LITTLE_SPREAD)

    def count(self, outcome: Outcome) -> None:
        self._resources.count_call(outcome.form, outcome.reason)

    def of_plain_code(self, record: Record, reason: str) -> Outcome:
        """Describe a call that ran as plain Python, apart from the islands in ``record``."""
        return record.outcome(reason, self._model, self._options.criterion)
