"""``python -m fxdp report`` on files as people write them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fxdp.cli import main

ROOT = Path(__file__).parents[1]
PRELUDE = "import torch\nfrom torch import nn\n"
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.masks = [torch.ones(3).cuda()]

    def forward(self, x):
        return self.fc(x) * self.masks[0]
"""
BLOCK = "class Block(nn.Linear):\n    def __init__(self):\n        super().__init__(4, 4)\n"


def python(*arguments, cwd=ROOT):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def report(devices, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch each time, and undoes what it changes."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments, target="model.py"):
        Path("model.py").write_text(PRELUDE + textwrap.dedent(source))
        status = main(["report", target, *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("arguments", [["--help"], ["report", "--help"]])
def test_help_warns_of_execution_and_does_not_import_torch(arguments):
    done = python("-X", "importtime", "-m", "fxdp", *arguments)
    assert done.returncode == 0 and "is executed" in " ".join(done.stdout.split())
    imported = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert "fxdp.cli" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("target", "model", "finding"),
    [
        ("mesh_autoencoder.py", "MeshAutoencoder", "spirals"),
        ("bound_methods.py", "classifier", "features"),
        ("segmentation.py", "Segmenter", "7x3x16x16:float32"),
        ("several_inputs.py", "model", "7x5:int64, 7x5:bool, 4x8:float32, 2.0"),
        ("several_inputs.py:Painter", "Painter", "do not fit"),
    ],
)
def test_reports_on_the_examples(report, target, model, finding):
    status, out, err = report("", target=str(ROOT / "examples" / target))
    assert status == 0, err
    assert f".py:{model}\n" in out and finding in out


def test_the_real_command_on_an_untidy_file(tmp_path):
    folder = tmp_path / "my modèles"
    folder.mkdir()
    (folder / "layers.py").write_text(PRELUDE + NET)
    source = """
        import argparse, os
        from layers import Net
        argparse.ArgumentParser().parse_args()
        print("chatter, GPUs:", os.environ["CUDA_VISIBLE_DEVICES"])
        net = Net().cuda()
        if __name__ == "__main__":
            raise RuntimeError("training started")
    """
    file = folder / "my net.v2.py"
    file.write_text(textwrap.dedent(source), encoding="utf-8-sig", newline="\r\n")
    done = python("-m", "fxdp", "report", file, "--input", "6x4", "--devices", "3", "--code", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "chatter, GPUs: -1" in done.stderr and "chatter" not in done.stdout
    for expected in ("Devices: 3", "6x4:float32 (from --input)", "masks[0]", "def forward("):
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (NET, "Net"),
        (NET + "net = alias = Net()\nhead = net.fc\nloss = nn.MSELoss()", "net"),
        (NET + "net = nn.DataParallel(Net()).cuda()", "net"),
        (NET + "def build():\n    model = Net().cuda()\n    return model", "build"),
        (NET + "def build(width=4) -> nn.Module:\n    return [Net()][0]", "build"),
        (NET + "def main():\n    model = Net()\n    model(None).backward()\n    return model", "Net"),
        (BLOCK + NET.replace("nn.Linear(4, 3)", "nn.Sequential(Block(), nn.Linear(4, 3))"), "Net"),
        (NET + "class Child(Net):\n    pass", "Child"),
        (NET + "class Loss(nn.MSELoss):\n    pass\ncriterion = Loss()", "Net"),
    ],
)
def test_finds_the_model(report, source, name):
    status, out, err = report(source)
    assert status == 0, err
    assert f"Model: model.py:{name}\n" in out and "masks[0]" in out


@pytest.mark.parametrize(
    ("source", "arguments", "note"),
    [
        (NET + "example_inputs = (torch.ones(5, 4),)", ["--input", "6x4"], "6x4:float32 (from --input)"),
        (NET + "example_inputs = (torch.ones(5, 4),)", [], "5x4:float32 (from example_inputs)"),
        (NET + "criterion = nn.MSELoss()\nexample_inputs = {'x': torch.ones(5, 4)}", [], "(from example_inputs)"),
        (
            NET + "criterion = nn.MSELoss()\nexample_inputs = {'x': torch.ones(5, 4), 'target': torch.ones(5, 3)}",
            [],
            "target=5x3:float32 (from example_inputs, with criterion)",
        ),
        ("net = nn.Bilinear(2, 3, 1)", ["--input", "4x2", "--input", "4x3:float"], "4x2:float32, 4x3:float32"),
        (NET, ["--devices", "3"], "6x4:float32 (guessed from the Linear layer fc)"),
        ("net = nn.Sequential(nn.Embedding(9, 2))", [], "4x16:int64 (guessed from the Embedding layer 0)"),
        ("net = nn.Conv2d(1, 2, 3)", [], "4x1x224x224:float32 (guessed"),
        ("net = nn.Bilinear(2, 3, 1)", [], "For the rest, pass --input"),
        ("net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Linear(5, 2))", [], "The model fails on 4x1x64"),
    ],
)
def test_says_where_the_inputs_come_from(report, source, arguments, note):
    status, out, err = report(source, *arguments)
    assert status == 0, err
    assert note in out


@pytest.mark.parametrize(
    ("source", "target", "arguments", "message"),
    [
        ("", "missing.py", [], "missing.py does not exist"),
        ("", ".", [], "is a folder"),
        ("def broken(:", "model.py", [], "line 3"),
        ("import not_installed", "model.py", [], "'not_installed' (model.py, line 3)"),
        ("raise SystemExit(0)", "model.py", [], "SystemExit"),
        ("", "model.py", [], "found no model"),
        (NET + BLOCK, "model.py", [], "several models: Net, Block"),
        (NET, "model.py:Nett", [], "name Net"),
        ("size = 3", "model.py:size", [], "not a torch.nn.Module"),
        ("class Wide(nn.Linear):\n    pass", "model.py", [], "needs arguments: in_features, out_features"),
        ("def build():\n    return nn.Linear(1 / 0, 2)", "model.py", [], "ZeroDivisionError"),
        (NET + "example_inputs = 'x'", "model.py", [], "Make it a tuple"),
        (NET + "criterion = 1\nexample_inputs = {'target': 0}", "model.py", [], "cannot be called"),
        (NET, "model.py", ["--input", "8,4"], "is not a shape"),
        (NET, "model.py", ["--input", "8x4:real"], "is not a dtype"),
        (NET, "model.py", ["--input", "9999999999x9999999999"], "smaller shape"),
        (NET, "model.py", ["--devices", "200"], "--devices"),
        (NET, "model.py", ["--input", "8x5"], "fails even on one device"),
    ],
)
def test_bad_usage_gets_a_few_lines(report, source, target, arguments, message):
    status, out, err = report(source, *arguments, target=target)
    assert (status, out) == (2, "")
    assert message in err and len(err.splitlines()) <= 3


def test_verbose_adds_the_traceback(report):
    status, _, err = report("1 / 0", "--verbose")
    assert status == 2 and "Traceback" in err and "1 / 0" in err


def test_a_failed_guess_shows_the_error_and_gives_no_verdict(report):
    source = NET.replace("self.fc(x)", "self.fc(x.view(-1, 5))").replace("self.fc =", "self.fc, self.norm =")
    status, out, err = report(source.replace("nn.Linear(4, 3)", "nn.Linear(4, 3), nn.BatchNorm1d(3)"), "--code")
    assert status == 0, err
    assert "RuntimeError: shape '[-1, 5]' is invalid for input of size 16 (model.py, line" in out
    assert "The form is not known yet" in out and "masks" in out
    assert "replica form" not in out and "shard" not in out
