"""Tables, projection and chart, from made-up results."""

import json

import pytest

pytest.importorskip("matplotlib")

from benchmarks import projection, summary


def row(ms, host_ms=None):
    return {"wall_ms": ms, "host_ms": host_ms or ms, "first_steps_ms": [4000, 500, 500], "peak_reserved_mib": 100}


def cell(model, replicas, rows):
    sizes = {"parameter_bytes": 500e6, "input_bytes_per_replica": 0, "output_bytes_per_replica": 200e6}
    return {"model": model, "replicas": replicas, "placement": "sharing 1 GPU", **sizes, "rows": rows}


def results(*cells, card="Some GPU"):
    conditions = {"size": "full", "precision": "fp32", "dropout": "off"}
    return {"hardware": [card], "versions": {"torch": "2"}, **conditions, "cells": list(cells)}


@pytest.fixture
def files(tmp_path):
    def write(*documents):
        for number, document in enumerate(documents):
            (tmp_path / f"{number}.json").write_text(json.dumps(document))
        return [str(tmp_path / f"{number}.json") for number in range(len(documents))]

    return write


def test_every_table_can_be_filled():
    phases = {phase: row(10) | {"traces": 2, "graph_bytes": 0} for phase in summary.PHASES}
    rows = {name: row(10) for names in [*summary.TABLES.values(), ["shard", "kernels"]] for name in names}
    rows |= {"fxdp-varied": {**phases, "traces": 2}, "stock-varied": phases}
    found = results(cell("resnet50", 2, rows), cell("bert-base", 2, rows), cell("bert-base", 8, rows))
    found["traffic"] = {"model": "gpt2", "replicas": 2, "size": "full"}
    found["traffic"] |= {"fxdp_bytes": 9, "stock_bytes": 14, "gradient_bytes": 9, "logit_bytes": 5}
    assert summary.render(found, projection.BANDWIDTHS).count("### ") == len(summary.TABLES) + 4


def test_the_projection_by_hand():
    measured = cell("gpt2", 4, {"fxdp": row(99, host_ms=5), "stock": row(300), "shard": row(40)})
    free = projection.project(measured, projection.costs(measured, 30, 1e12))
    assert free == pytest.approx({"fxdp": 30, "stock": 300, "stock-threads": None, "eager DDP": 40})

    # At 1 GB/s the links decide: 500 ms for the parameters, 67.1 for a bucket and 200 for a shard's output.
    slow = projection.project(measured, projection.costs(measured, 30, 1))
    expected = {"fxdp": 2 * (500 + 2 * 67.1), "stock": 30 + 1000 + 1200, "eager DDP": 10 + 750}
    assert {name: slow[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("name", "mark"), [("chart.svg", b"<svg"), ("chart.png", b"PNG")])
def test_several_files_give_one_summary_and_a_chart(files, tmp_path, capsys, name, mark):
    first = results(cell("gpt2", 2, {"fxdp": row(99), "kernels": row(9)}))
    second = results(cell("gpt2", 2, {"fxdp": row(20), "stock": row(150)}))
    assert summary.main([*files(first, second), "--chart", str(tmp_path / name), "--pcie", "12"]) == 0
    text = capsys.readouterr().out
    assert "150.0 (7.50)" in text and "replicas share one GPU" in text and "Inference" not in text
    assert "A projection, not a measurement" in text and "PCIe at 12 GB/s" in text
    assert mark in (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("documents", "arguments", "message"),
    [
        ([results(), results(card="Another GPU")], [], "differ in hardware"),
        ([[]], [], "was not written by"),
        ([], ["missing.json"], "cannot read"),
        ([results()], ["--chart", "chart.gif"], ".svg or .png"),
        ([results()], ["--chart", "chart.svg"], "needs a cell"),
        ([results()], ["--nvlink", "0"], "above 0"),
    ],
)
def test_bad_usage(files, capsys, documents, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        summary.main([*files(*documents), *arguments])
    assert message in capsys.readouterr().err
