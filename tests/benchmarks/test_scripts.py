"""The benchmark of whole scripts, at its tiny size."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import pipeline, scripts, scripts_summary
from benchmarks.machine import VirtualDevices
from benchmarks.recipes import recipes
from fxdp import parallelize, report, virtual
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("error::fxdp.FxdpWarning")


@pytest.mark.parametrize("name", ["llama_lora", "t5", "whisper", "lstm", "two_forwards"])
def test_a_recipe_is_captured_whole_and_traced_once(devices, name):
    recipe, machine = recipes(is_tiny=True)[name], VirtualDevices(devices[:2])
    net = parallelize(recipe.build(), machine.devices)
    step = scripts.make_step(recipe, net, 2 * recipe.rows, machine)
    for _ in range(3):
        virtual.products.clear()
        step()
    assert (report(net).form, report(net).traces) == ("graph", 1), report(net).reason
    assert virtual.products[1] > 0.4 * virtual.products.total()


def test_the_command_measures_each_row_in_a_worker(tmp_path, capsys):
    assert scripts.main(["lstm", "--cpu", "--json", str(tmp_path / "scripts.json")]) == 0
    rows = json.loads((tmp_path / "scripts.json").read_text())["recipes"]["lstm"]
    assert rows.pop("second")["warm_up_s"] > 0
    assert rows.keys() == {"shard", "one", "fxdp", "stock"} and all(row["ms"] > 0 for row in rows.values())
    assert f"{rows['fxdp']['ms'] / rows['one']['ms']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "words"), [(["lstn", "--cpu"], "no recipe lstn"), (["lstm"], "too few GPUs")])
def test_bad_usage(monkeypatch, capsys, arguments, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match="2"):
        scripts.main(arguments)
    assert words in capsys.readouterr().err


def test_the_summary_takes_the_floor_and_averages_only_what_is_complete(tmp_path, capsys):
    def rows(**times):
        return {row: {"ms": float(ms)} if ms else {"error": "it broke"} for row, ms in times.items()}

    found = {"a": rows(one=100, fxdp=25, shard=10, card=20, stock=None), "b": rows(one=10, fxdp=10, shard=None)}
    results = {"versions": {"torch": "2"}, "devices": 4, "split_card": "partitions", "hardware": "card"}
    (tmp_path / "in.json").write_text(json.dumps(results | {"recipes": found}))
    scripts_summary.main([str(tmp_path / "in.json"), "--chart", str(tmp_path / "out.svg")])
    printed = capsys.readouterr().out
    table = {cells[1]: cells[3:9] for line in printed.splitlines() if (cells := line.replace(" ", "").split("|"))[1:]}
    assert table["a"] == ["100.0", "-", "25.0", "20.0", "0.25", "1.25"]
    assert table["geometricmean"][4:] == ["0.50", "-"]
    assert "4 partitions of one card" in printed and "a, stock: it broke" in printed
    assert "floor under eager DDP" in (tmp_path / "out.svg").read_text()


def test_compiled_rows_have_processes_and_caches_of_their_own(monkeypatch):
    def start(command, env, **_):
        rows = command[command.index("--rows") + 1 :]
        started.append((*rows, "--compile" in command, env["TORCHINDUCTOR_CACHE_DIR"].rpartition("/")[2]))
        printed = json.dumps({"rows": {rows[0]: {"ms": 10.0 + len(started), "warm_up_s": 5.0}}})
        return SimpleNamespace(returncode=0, communicate=lambda timeout: (printed, ""))

    started = []
    monkeypatch.setattr(scripts.subprocess, "Popen", start)
    assert scripts.main(["t5", "--cpu", "--compile"]) == 0
    assert started == [("fxdp", True, "t5-fxdp"), ("shard", True, "t5-shard"), ("cached", True, "t5-fxdp")]


def test_the_table_of_pipelines_in_the_manual_has_the_stored_figures():
    cases = json.loads((ROOT / "benchmarks/results/pipeline.json").read_text())["cases"]
    page, printed = (ROOT / "docs/performance.md").read_text(), pipeline.table(cases)
    for found in cases.values():
        ratio = f"{found['fxdp']['ms'] / found['plain']['ms']:.2f}"
        assert f"| {found['fxdp']['ms']:.0f} | {ratio} |" in page and ratio in printed


@pytest.mark.parametrize("name", ["scripts", "compiled"])
def test_the_tables_of_scripts_in_the_manual_have_the_stored_figures(name):
    printed = scripts_summary.table(json.loads((ROOT / f"benchmarks/results/{name}.json").read_text()))
    assert printed.split("\n\n")[1] in (ROOT / "docs/performance.md").read_text()
