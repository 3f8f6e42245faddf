"""What happened to each part of an opened model in one call, and the report of it."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from fxdp.passes.analysis.work import Work
from fxdp.passes.program import identifier
from fxdp.reporting import Row
from fxdp.reporting.outcome import ONE_ROW, Outcome

NAME = "islands"


class Callee(NamedTuple):
    """A module or a function of a finished call. A report must not keep the user's modules alive."""

    label: str
    is_module: bool
    find: Callable[[], Any]

    @classmethod
    def of(cls, part: Any) -> "Callee":
        if isinstance(part, nn.Module):
            return cls(type(part).__name__, True, weakref.ref(part))
        return cls(getattr(part, "__name__", "function"), False, lambda: part)


@dataclass
class Record:
    """What happened in one call to each module and function that plain code called, by ``id``.

    Attributes:
        islands: The program that ran for each part that was spread.
        opened: Why a part ran as plain Python.
        kept: Why a part that could be captured ran on the first device.
    """

    work: Work = field(default_factory=Work)
    islands: dict[int, tuple[Any, Outcome | None]] = field(default_factory=dict)
    opened: dict[int, tuple[Any, str]] = field(default_factory=dict)
    kept: dict[int, tuple[Any, str]] = field(default_factory=dict)
    calls: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Record") -> None:
        """Count ``other`` as a part of this call. Neither has been finished."""
        self.work += other.work
        self.islands |= other.islands
        self.opened |= other.opened
        self.kept |= other.kept
        self.calls += other.calls

    def finish(self) -> None:
        """Replace each module and function with a `Callee`. Until now they were held, so that no ``id`` recurs."""
        tables: tuple[dict[int, Any], ...] = (self.islands, self.opened, self.kept)
        for table in tables:
            table.update({key: (Callee.of(part), detail) for key, (part, detail) in table.items()})

    def outcome(self, reason: str, model: nn.Module, criterion: Any) -> Outcome:
        """Finish the call, and describe it. One without any island has used one device."""
        self.finish()
        name_of = functools.cache(functools.partial(namer, model, criterion))
        program, rows = lambda: self.program(name_of()), lambda: self.rows(name_of())
        uncounted = tuple(sorted(self.work.uncounted))
        if self.islands:
            return Outcome("islands", reason, program, rows, self.work.share, uncounted)
        if self.opened and reason != ONE_ROW:
            reason += ", and fxdp.report(net) says why no part of it is spread"
        return Outcome("single", reason, program, rows, 0.0, uncounted)

    def rows(self, name_of: Callable[[Callee], str]) -> list[Row]:
        done = "opened: runs once as plain Python, on the whole batch"
        rows = [Row(NAME, name_of(part), reason, done) for part, reason in self.opened.values()]
        details: dict[int, list[Row]] = {}  # like layers share a program, whose rows are given once
        for key, (part, outcome) in self.islands.items():
            kind = part.label if part.is_module else "function"
            times = f", called {self.calls[key]} times" if self.calls[key] > 1 else ""
            rows.append(Row(NAME, name_of(part), f"{kind}{times}", "an island: spread over the devices"))
            if outcome and id(outcome.program) not in details and part.is_module:
                own = outcome.rows()
                details[id(outcome.program)] = [
                    row._replace(location=f"{name_of(part)}: {row.location}") for row in own
                ]
        rows += [Row(NAME, name_of(part), reason, "runs on the first device") for part, reason in self.kept.values()]
        return rows + [row for own in details.values() for row in own]

    def program(self, name_of: Callable[[Callee], str]) -> fx.GraphModule:
        """An outline: the islands' programs, in the order of their first call. The user's own code joins them."""
        graph, root = fx.Graph(), nn.Module()
        value = graph.placeholder("inputs")
        for number, (part, outcome) in enumerate(self.islands.values()):
            value = graph.call_function(plain_python, (value,))
            if outcome:
                name = f"island_{number}_{identifier(name_of(part))}"
                root.add_module(name, outcome.program)
                value = graph.call_module(name, (value,))
        graph.output(graph.call_function(plain_python, (value,)))
        return fx.GraphModule(root, graph, "DataParallelProgram")


def plain_python(values: Any) -> Any:
    """Stands for the user's code between two islands."""
    raise NotImplementedError("This program is an outline of a call in islands. Call the net itself.")


def namer(model: nn.Module, criterion: Any) -> Callable[[Callee], str]:
    """A function that gives a part's path in the model, or else its type or name."""
    paths = {id(criterion): "criterion"}
    for root, prefix in ((criterion, "criterion"), (model, "")):
        if isinstance(root, nn.Module):
            paths |= {id(module): path or "model" for path, module in root.named_modules(prefix=prefix)}

    def name_of(part: Callee) -> str:
        return part.label if (found := part.find()) is None else paths.get(id(found), part.label)

    return name_of
