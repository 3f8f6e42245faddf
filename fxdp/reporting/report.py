"""The report, and which words it puts in which format."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from fxdp.errors import FxdpError
from fxdp.reporting import markup, terminal
from fxdp.reporting.advice import NO_CALL, WELL_SPREAD
from fxdp.reporting.calls import Calls
from fxdp.reporting.rows import HEADERS, Row, condense
from fxdp.reporting.sizes import in_words

JSON_VERSION = 1

Form = Literal["graph", "islands", "pipeline", "replica", "single"]


@dataclass(frozen=True)
class Verdict:
    """How one step on several devices went, beside the same step on one.

    Attributes:
        result: ``"unknown"`` where the numbers could not be compared.
        detail: The same in words, with the error or the first difference.
        bytes_per_step: What was copied between devices, if the whole step was run.
    """

    result: Literal["agrees", "differs", "crashes", "unknown"]
    detail: str
    bytes_per_step: int | None = None


@dataclass(frozen=True)
class Report:
    """What fxdp did for the latest call. Only the command line fills the fields from ``model`` to ``code``.

    Attributes:
        rows: The transformations, in the order of the passes.
        form: ``"graph"``, ``"islands"``, ``"pipeline"``, ``"replica"``, or ``"single"`` for a call that ran on one
            device at a time. On the command line it is ``None`` if the model was not run.
        reason: Why that form was chosen.
        devices: One name per replica, or per device of a pipeline.
        spread: The share of multiply-adds that runs per device; ``None`` in the replica form, and if some work
            is ``uncounted``.
        traces: How many fx graphs this module has traced and compiled, or has taken over from a like model.
        graph_replays: How many CUDA graphs it has launched.
        graph_bytes: The memory that it holds for CUDA graphs, on the device that holds the most.
        model: Where the model comes from.
        inputs: What it was called with.
        stock: How a step goes under ``nn.DataParallel``.
        fxdp: How it goes under fxdp.
        code: The source of the parallel program.
        calls: How many calls of the whole run took each form.
        uncounted: The operators that ran on the whole batch, and whose work fxdp cannot count.
        advice: The one thing to change, in words.
        is_pipeline: The model's layers lie on several devices, whatever form the latest call took.
    """

    rows: tuple[Row, ...]
    form: Form | None
    reason: str
    devices: tuple[str, ...]
    spread: float | None = None
    traces: int = 0
    graph_replays: int = 0
    graph_bytes: int = 0
    model: str | None = None
    inputs: str | None = None
    stock: Verdict | None = None
    fxdp: Verdict | None = None
    code: str | None = None
    calls: Calls = field(default_factory=Calls, hash=False)
    uncounted: tuple[str, ...] = ()
    advice: str = ""
    is_pipeline: bool = False

    def __str__(self) -> str:
        width, rows = terminal.terminal_width(), condense(self.rows)
        blocks = [
            "\n".join(terminal.paragraph(f"{label}: {text}", width) for label, text in lines)
            for lines in (self._summary(), self._subject(), self._verdicts())
        ]
        blocks.append(terminal.table_of_passes(rows, width) if rows else "")
        if len(rows) < len(self.rows):
            where = "report.rows" if self.model is None else "--format json"
            blocks.append(terminal.paragraph(f"This table is folded; {where} has all {len(self.rows)} rows.", width))
        return "\n\n".join(filter(None, [*blocks, self.code]))

    def to_markdown(self) -> str:
        return markup.markdown(self._lines(), condense(self.rows), self.code)

    def _repr_html_(self) -> str:
        return markup.html_fragment(self._lines(), condense(self.rows), self.code)

    def to_json(self) -> str:
        """The report as a JSON document with a ``version``. Its rows are not folded."""
        rows = [dict(zip(HEADERS, row, strict=True)) for row in self.rows]
        return json.dumps({"version": JSON_VERSION, **asdict(self), "rows": rows}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Read what `to_json` wrote. Fields that a document lacks get their defaults, and unknown ones are skipped."""
        try:
            document = json.loads(text)
            if (version := document["version"]) != JSON_VERSION:
                raise FxdpError(f"This report has version {version!r}, and this fxdp reads {JSON_VERSION}. Upgrade it.")
            values = _known(cls, document)
            values["rows"] = tuple(Row(*(row[key] for key in HEADERS)) for row in document["rows"])
            values["devices"] = tuple(document["devices"])
            values["calls"] = Calls(document.get("calls", {}))
            values["uncounted"] = tuple(document.get("uncounted", ()))
            values |= {name: Verdict(**_known(Verdict, values[name])) for name in ("stock", "fxdp") if values.get(name)}
            return cls(**values)
        except (ValueError, KeyError, TypeError) as error:
            raise FxdpError(
                f"This is not a report ({type(error).__name__}: {error}). Pass the text that to_json() returned."
            ) from error

    def _lines(self) -> list[tuple[str, str]]:
        return self._summary() + self._subject() + self._verdicts()

    def _subject(self) -> list[tuple[str, str]]:
        if self.model is None:
            return []
        return [("Model", self.model), ("Devices", f"{len(self.devices)}, virtual"), ("Inputs", self.inputs or "none")]

    def _verdicts(self) -> list[tuple[str, str]]:
        verdicts = {"Under nn.DataParallel": self.stock, "Under fxdp": self.fxdp}
        lines = [(label, verdict.detail) for label, verdict in verdicts.items() if verdict]
        if self.fxdp and self.fxdp.bytes_per_step is not None:
            moved = f"{in_words(self.fxdp.bytes_per_step)} between devices per step"
            if self.stock and self.stock.bytes_per_step is not None:
                moved += f" (nn.DataParallel: {in_words(self.stock.bytes_per_step)})"
            lines.append(("Moved", moved))
        return lines

    def _summary(self) -> list[tuple[str, str]]:
        """Whether the work is spread, how much of it, and what to change."""
        alone = f"{', '.join(self.devices)}, one device at a time" if self.is_pipeline else f"{self.devices[0]} alone"
        where = {None: "", "single": f"on {alone}: "}
        program = where.get(self.form, f"{self.form} form on {', '.join(self.devices)}: ") + self.reason
        lines = [
            ("Spread", self._spread_in_words()),
            ("Calls", self._calls_in_words()),
            ("Program", "" if self.reason == NO_CALL else program),
            ("To change", self.advice),
        ]
        return [(label, text) for label, text in lines if text]

    def _spread_in_words(self) -> str:
        count, names = len(self.devices), ", ".join(self.uncounted)
        if self.form is None:
            return "not known"
        if self.reason == NO_CALL:
            return "not now, as the model has left its first device" if self.calls else NO_CALL
        if count < 2:
            return "no, there is only one device"
        if self.form == "single":
            return "not in the latest call" if self.calls.keys() - {"single"} else "no"
        if self.form == "pipeline":
            found = [f" of {row.found}, in which {row.done}" for row in self.rows if row[:2] == ("pipeline", "batch")]
            if self.uncounted:
                return f"an unknown share, as the work of {names} runs on the whole batch and cannot be counted"
            return "yes, as a pipeline" + (found[0] if len(set(found)) == 1 else "")
        if self.uncounted:
            return f"an unknown share, as the work of {names} runs on the first device and cannot be counted"
        if self.form == "replica":
            return "yes, each replica runs the whole model on its shard"
        if self.spread is None:
            return "not known before the first call"
        answer = "yes" if self.spread >= WELL_SPREAD else "partly" if self.spread else "no"
        return f"{answer}, {self.spread:.0%} of the multiply-adds"

    def _calls_in_words(self) -> str:
        counts = sorted(self.calls.items(), key=lambda entry: -entry[1])
        alone = "on one device at a time" if self.is_pipeline else "on one device"
        return ", ".join(f"{n:,} {alone if form == 'single' else f'in {form} form'}" for form, n in counts)


def _known(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    return {own.name: document[own.name] for own in fields(kind) if own.name in document}
