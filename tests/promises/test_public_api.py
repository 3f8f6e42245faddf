"""What users' code and scripts rely on stays as it is in ``fixtures/api.txt``.

Additions pass. To pin them too: ``python -m tests.promises.test_public_api > tests/fixtures/api.txt``.
"""

import argparse
import inspect
import itertools

import pytest

import fxdp
from fxdp import cli
from fxdp.checking.result import Advice, Comparison
from fxdp.reporting import Row, Verdict
from tests.support import ROOT

PINNED = ROOT / "tests" / "fixtures" / "api.txt"
FIELD_TYPES = [Advice, Comparison, Row, Verdict]  # of `Report` and `CheckResult`
INTERNAL = {"dispatcher"}  # `fxdp.report` calls it


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def class_lines(kind):
    name = kind.__name__
    yield from (f"{name} is a {base.__name__}" for base in kind.__bases__ if base is not object)
    if issubclass(kind, Exception):
        return
    if kind is not fxdp.ParallelModule:  # only `parallelize` makes one
        yield name + signature(kind)
    own = {member for base in kind.__mro__ if base.__module__.startswith("fxdp") for member in vars(base)}
    for member in sorted(member for member in own - INTERNAL if not member.startswith("_")):
        value = getattr(kind, member)
        if callable(value) or isinstance(value, property):
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def command_lines(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_lines(subparser, f"{command} {name}")
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            values = [""] if action.nargs == 0 or not action.option_strings else action.choices or ["VALUE"]
            yield from (f"{command} {flag} {value}".strip() for value in values)


def current_lines():
    for value in [*(getattr(fxdp, name) for name in fxdp.__all__), *FIELD_TYPES]:
        yield from class_lines(value) if isinstance(value, type) else [value.__name__ + signature(value)]
    yield from command_lines(cli._parser(), "fxdp")


def by_name(lines):
    return {line.partition("(")[0]: line for line in lines}


def parameters(line):
    """Those that can be given by position, and the rest."""
    listed = [part for part in line.partition("(")[2].removesuffix(")").split(", ") if part]
    ordered = list(itertools.takewhile(lambda part: not part.startswith("*"), listed))
    return ordered, set(listed[len(ordered) :])


def still_serves(old, new):
    (old_ordered, old_rest), (new_ordered, new_rest) = parameters(old), parameters(new)
    appended = new_ordered[len(old_ordered) :]
    takes_more = any(part.startswith("*") and part[1:].isidentifier() for part in old_rest)
    return (
        ("(" in old) == ("(" in new)
        and new_ordered[: len(old_ordered)] == old_ordered
        and old_rest <= new_rest
        and not (appended and takes_more)
        and all("=" in part or part.startswith("*") for part in [*appended, *new_rest - old_rest])
    )


def test_what_is_pinned_still_holds():
    current, pinned = by_name(current_lines()), by_name(PINNED.read_text().splitlines())
    assert [name for name in pinned if name not in current] == []
    assert {old: current[name] for name, old in pinned.items() if not still_serves(old, current[name])} == {}


def test_every_public_name_is_pinned():
    assert set(fxdp.__all__) <= {name.split()[0] for name in by_name(PINNED.read_text().splitlines())}


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2)", True),
        ("f(a, *, b=1)", "f(a, c=2, *, d=3, b=1)", True),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1, c=2)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a, *args)", "f(a, b=1, *args)", False),
        ("f(a, **kwargs)", "f(a)", False),
        ("f", "f(self)", False),
    ],
)
def test_which_changes_pass(old, new, serves):
    assert still_serves(old, new) == serves


if __name__ == "__main__":
    print(*current_lines(), sep="\n")
