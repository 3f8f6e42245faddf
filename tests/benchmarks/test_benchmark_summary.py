"""Tables, from made-up results."""

import json

import pytest

from benchmarks import summary


def row(ms, host_ms=None):
    return {"wall_ms": ms, "host_ms": host_ms or ms, "first_steps_ms": [4000, 500, 500], "peak_reserved_mib": 100}


def cell(model, replicas, rows):
    return {"model": model, "replicas": replicas, "placement": "sharing 1 GPU", "rows": rows}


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
    rows = {name: row(10) for names in [*summary.TABLES.values(), ["shard"]] for name in names}
    rows |= {"fxdp-varied": {**phases, "traces": 2}, "stock-varied": phases}
    found = results(cell("resnet50", 2, rows), cell("bert-base", 2, rows), cell("bert-base", 8, rows))
    found["traffic"] = {"model": "gpt2", "replicas": 2, "size": "full"}
    found["traffic"] |= {"fxdp_bytes": 9, "stock_bytes": 14, "gradient_bytes": 9, "logit_bytes": 5}
    assert summary.render(found).count("### ") == len(summary.TABLES) + 3


def test_several_files_give_one_summary(files, capsys):
    first = results(cell("gpt2", 2, {"fxdp": row(99)}))
    second = results(cell("gpt2", 2, {"fxdp": row(20), "stock": row(150)}))
    assert summary.main(files(first, second)) == 0
    text = capsys.readouterr().out
    assert "150.0 (7.50)" in text and "replicas share one GPU" in text and "Inference" not in text


@pytest.mark.parametrize(
    ("documents", "arguments", "message"),
    [
        ([results(), results(card="Another GPU")], [], "differ in hardware"),
        ([[]], [], "was not written by"),
        ([], ["missing.json"], "cannot read"),
    ],
)
def test_bad_usage(files, capsys, documents, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        summary.main([*files(*documents), *arguments])
    assert message in capsys.readouterr().err
