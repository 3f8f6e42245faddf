"""A report's formats."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest

from fxdp import FxdpError
from fxdp.reporting import Report, Row, Verdict
from fxdp.reporting.calls import Calls
from fxdp.reporting.rows import condense, fold

HOSTILE = "a|b \"c' <script> &lt; *d* _e_ `f` [g](h) $i$ \\|\n\x1b[2J"
SPELT_OUT = HOSTILE.replace("\n", "\\n").replace("\x1b", "\\x1b")


def tensor_row(location, shape="[4, 4]"):
    return Row("lower attributes", location, f"tensor {shape} in a list", "made an input of every replica")


def report_of(*rows, **fields):
    return Report(rows, "graph", "captured as one graph", ("vdev:0", "vdev:1"), 1.0, **fields)


def test_rows_fold_on_the_numbers_that_vary():
    masks = [tensor_row(f"stage2.layers.{i}.masks[0]", f"[{2**i}, 4]") for i in range(12)]
    pair = [tensor_row("up[0]"), tensor_row("up[1]")]
    lines = [Row("batch analysis", f"model.py:{line}", "sort may mix samples", "runs once") for line in (11, 12, 13)]
    folded = fold([masks[0], *pair, *masks[1:], *lines])
    assert folded == [tensor_row("12 x stage2.layers.*.masks[0]", "[*, 4]"), *pair, *lines]


def test_an_obstacle_that_repeats_stands_once_and_no_other_is_lost():
    opened, mixing = "opened: runs once as plain Python", "runs once, on the gathered batch"
    same = [Row("islands", path, "the code uses NumPy (a.py:3)", opened) for path in ("up.0", "up.1", "head")]
    others = [Row("islands", f"part{line}", f"the code uses NumPy (b.py:{line})", opened) for line in range(12)]
    sorts = [Row("analysis", f"a.py:{n}", f"{'3 x ' * (n == 8)}sort may mix samples", mixing) for n in (7, 8)]
    assert condense([same[0], sorts[0], *others, *same[1:], sorts[1]]) == [
        same[0]._replace(location="3 x up.*; head"),
        *others,
        sorts[0]._replace(location="4 x a.py:7; a.py:8"),
    ]


def test_many_routine_rows_become_one():
    rows = [tensor_row(name) for name in "abcdefghij"]
    assert condense(rows[:6]) == rows[:6]
    assert condense(rows) == [tensor_row("10 x a; b; c; d and 6 more")]
    assert str(report_of(*rows)).endswith("report.rows has all 10 rows.")


def test_uncounted_work_is_named_in_place_of_a_figure():
    first = str(report_of(uncounted=("mylib.scan",))).splitlines()[0]
    assert first.startswith("Spread: an unknown share") and "mylib.scan" in first and "%" not in first


@pytest.mark.parametrize("width", [40, 60, 80, 119, 120, 160])
def test_the_table_fits_and_loses_nothing(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    rows = [tensor_row("Q" * 300), tensor_row("層" * 90), Row("emit", "", "", "Z " * 90)]
    text = str(report_of(*rows, stock=Verdict("crashes", "J" * 300)))
    assert max(len(line) + line.count("層") for line in text.splitlines()) <= width
    assert [text.count(part) for part in ("Q", "層", "Z", "J", "lower attributes", "emit")] == [300, 90, 90, 300, 1, 1]


def test_hostile_text_in_the_table(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = str(report_of(tensor_row(HOSTILE), model=HOSTILE))
    assert text.count(SPELT_OUT) == 2 and "\x1b" not in text


def test_hostile_text_in_markdown():
    *_, table, code = report_of(tensor_row(HOSTILE), code="x = '```'").to_markdown().split("\n\n")
    (line,) = table.splitlines()[2:]
    cells = re.findall(r"((?:\\.|[^\\|])+)\|", line)
    assert len(cells) == 4 and re.sub(r"\\(.)", r"\1", cells[1]).strip() == SPELT_OUT
    assert not set(re.sub(r"\\.", "", cells[1])) & set("<>*_`[]&$")
    assert code == "````python\nx = '```'\n````"


def test_hostile_text_in_a_notebook():
    fragment = report_of(tensor_row(HOSTILE), inputs=HOSTILE, model="m")._repr_html_()
    page = ElementTree.fromstring(f"<div>{fragment.replace('<br>', '')}</div>")
    assert ["".join(cell.itertext()) for cell in page.iter("td")] == list(tensor_row(SPELT_OUT))
    assert page.find(".//script") is None


def test_json_comes_back_whole():
    report = report_of(
        *(tensor_row(f"{HOSTILE}[{i}]") for i in range(3)),
        model="model.py:Net",
        stock=Verdict("crashes", HOSTILE),
        fxdp=Verdict("agrees", "agrees", 12),
        calls=Calls(graph=3, single=1),
        uncounted=("mylib.scan",),
        advice=HOSTILE,
    )
    assert Report.from_json(report.to_json()) == report
    assert hash(Report.from_json(report.to_json())) == hash(report)
    assert dataclasses.asdict(report)["calls"] == {"graph": 3, "single": 1}


FIRST_JSON = {
    "version": 1,
    "rows": [{"pass": "emit", "location": "net.code", "found": "steps", "done": "a GraphModule"}],
    "form": "graph",
    "reason": "captured as one graph",
    "devices": ["vdev:0", "vdev:1"],
    "spread": 1.0,
    "traces": 2,
    "graph_replays": 3,
    "graph_bytes": 4,
}


def test_json_with_fewer_or_more_fields_opens():
    report = Report.from_json(json.dumps({**FIRST_JSON, "added_later": 1}))
    assert json.loads(report.to_json()).items() >= FIRST_JSON.items()
    assert report.calls == {} and report.calls["graph"] == 0
    assert report.stock is None and "a GraphModule" in str(report)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not a report"), ("[]", "not a report"), ('{"version": 1}', "'rows'"), ('{"version": 2}', "Upgrade")],
)
def test_other_json_is_refused(text, message):
    with pytest.raises(FxdpError, match=message):
        Report.from_json(text)
