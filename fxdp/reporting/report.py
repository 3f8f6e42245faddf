"""The report, and which words it puts in which format."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from fxdp.errors import FxdpError
from fxdp.reporting import markup, terminal
from fxdp.reporting.rows import HEADERS, Row, fold

JSON_VERSION = 1

Form = Literal["graph", "islands", "replica", "single"]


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
    """What fxdp did for the latest call. The fields from ``model`` on are filled by the command line only.

    Attributes:
        rows: The transformations, in the order of the passes.
        form: ``"graph"``, ``"islands"``, ``"replica"``, or ``"single"`` for a call that ran on one device. On the
            command line it is ``None`` if the model was not run.
        reason: Why that form was chosen.
        devices: One name per replica.
        spread: The share of multiply-adds that runs per device; ``None`` in the replica form.
        traces: How many fx graphs this module has traced and compiled.
        graph_replays: How many CUDA graphs it has launched.
        graph_bytes: The memory that it holds for CUDA graphs, on the device that holds the most.
        model: Where the model comes from.
        inputs: What it was called with.
        stock: How a step goes under ``nn.DataParallel``.
        fxdp: How it goes under fxdp.
        code: The source of the parallel program.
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

    def __str__(self) -> str:
        width = terminal.terminal_width()
        blocks = [
            "\n".join(terminal.paragraph(f"{label}: {text}", width) for label, text in lines)
            for lines in (self._subject(), self._verdicts(), self._summary())
        ]
        blocks += [terminal.table_of_passes(fold(self.rows), width) if self.rows else "", self.code or ""]
        return "\n\n".join(filter(None, blocks))

    def to_markdown(self) -> str:
        return markup.markdown(self._subject() + self._verdicts() + self._summary(), fold(self.rows), self.code)

    def _repr_html_(self) -> str:
        return markup.html_fragment(self._subject() + self._verdicts() + self._summary(), fold(self.rows), self.code)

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
            values |= {name: Verdict(**_known(Verdict, values[name])) for name in ("stock", "fxdp") if values.get(name)}
            return cls(**values)
        except (ValueError, KeyError, TypeError) as error:
            raise FxdpError(
                f"This is not a report ({type(error).__name__}: {error}). Pass the text that to_json() returned."
            ) from error

    def _subject(self) -> list[tuple[str, str]]:
        if self.model is None:
            return []
        return [("Model", self.model), ("Devices", f"{len(self.devices)}, virtual"), ("Inputs", self.inputs or "none")]

    def _verdicts(self) -> list[tuple[str, str]]:
        verdicts = {"Under nn.DataParallel": self.stock, "Under fxdp": self.fxdp}
        return [(label, verdict.detail) for label, verdict in verdicts.items() if verdict]

    def _summary(self) -> list[tuple[str, str]]:
        where = {None: "", "single": f"on {self.devices[0]} alone: "}
        lines = [("Program", where.get(self.form, f"{self.form} form on {', '.join(self.devices)}: ") + self.reason)]
        if self.spread is not None:
            lines.append(("Spread", f"{self.spread:.0%} of the multiply-adds"))
        if self.fxdp and self.fxdp.bytes_per_step is not None:
            moved = f"{_size(self.fxdp.bytes_per_step)} between devices per step"
            if self.stock and self.stock.bytes_per_step is not None:
                moved += f" (nn.DataParallel: {_size(self.stock.bytes_per_step)})"
            lines.append(("Moved", moved))
        return lines


def _known(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    return {field.name: document[field.name] for field in fields(kind) if field.name in document}


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
