"""``python -m fxdp report`` on files as people write them."""

import textwrap
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.commands import PRELUDE, python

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
        os.system("echo more chatter")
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
        (
            "net = nn.Bilinear(2, 3, 1)",
            ["--input", "input2=4x3", "--input", "4x2"],
            "4x2:float32, input2=4x3:float32 (from --input)",
        ),
        (NET, ["--criterion", "CrossEntropyLoss"], "4x4:float32, target=4:int64"),
        (NET, ["--criterion", "torch.nn.functional:mse_loss"], "target=4x3:float32"),
        (NET + "def loss(y, t):\n    return y.sum()", ["--criterion", "loss", "--input", "target=4x7"], "target=4x7"),
        ("net = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(784, 2))", [], "4x1x28x28:float32 (guessed"),
        ("net = nn.Bilinear(2, 3, 1)", [], "For the rest, pass --input"),
        (NET.replace("return", "assert not self.training, 'no targets in training'; return"), [], "run with --eval"),
        (
            NET.replace("fc(x)", "fc(x['a'])") + "example_inputs = [{'a': torch.ones(5, 4), 'names': list('abcde')}]",
            [],
            "{a: 5x4:float32, names: list of 5}",
        ),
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
        ("raise ValueError('\\x1b[2J')", "model.py", [], "ValueError: \\x1b[2J"),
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
        (NET, "model.py", ["--input", "y=8x4"], "unexpected keyword argument 'y'"),
        (NET, "model.py", ["--input", "x=8x4", "--input", "x=8x4"], "names x twice"),
        (NET, "model.py", ["--input", "8 x=4"], "is not an argument's name"),
        ("1 / 0", "model.py", ["--input", "100000x3x2240x2240"], "GB of memory"),
        ("net = nn.Sequential(nn.Upsample(10**7), nn.Conv1d(1, 1, 1))", "model.py", ["--input", "99999x1x1"], "GB of"),
        ("", "no_such.module:Net", [], "no_such.module does not exist"),
        ("", "torch.nn:Linaer", [], "name Linear"),
        ("", "torch.nn:Linear", ["--arg", "in_features=2"], "Pass --arg out_features=VALUE"),
        (NET, "model.py", ["--arg", "width"], "is not KEY=VALUE"),
        (NET, "model.py", ["--arg", "width=3"], "unexpected keyword argument 'width'"),
        (NET + "net = Net()", "model.py:net", ["--arg", "width=3"], "is built already"),
        (NET, "model.py", ["--criterion", "CrossEntropy"], "such as CrossEntropyLoss"),
        (NET, "model.py", ["--criterion", "MSELoss", "--input", "target=4x9"], "the criterion fails"),
        ("net = nn.GRU(4, 4)", "model.py", ["--criterion", "MSELoss"], "It gets a tuple"),
        (NET, "model.py", ["--in-dims", "{'mask': None}"], "in_dims names 'mask'"),
        (NET, "model.py", ["--graph", "picture.txt"], "cannot tell the format"),
        (NET, "model.py", ["--graph", "nowhere/picture.dot"], "does not exist"),
        ("net = nn.Bilinear(2, 3, 1)", "model.py", ["--graph", "picture.dot"], "found no inputs"),
        (NET, "model.py", ["--graph", "picture.dot", "--input", "1x4"], "no parallel program"),
    ],
)
def test_bad_usage_gets_a_few_lines(report, source, target, arguments, message):
    status, out, err = report(source, *arguments, target=target)
    assert (status, out) == (2, "")
    assert message in err and len(err.splitlines()) <= 3


SIZED = """
class Sized(nn.Linear):
    def __init__(self, width, bias, name):
        assert (bias, name) == (False, "a=b")
        super().__init__(width, 2, bias)
"""


@pytest.mark.parametrize("target", ["model.py", "model.py:Sized", "model:Sized"])
def test_arguments_reach_the_class(report, target):
    status, out, err = report(SIZED, "--arg", "width=7", "--arg", "bias=false", "--arg", "name=a=b", target=target)
    assert status == 0, err
    assert "4x7:float32" in out


@pytest.mark.parametrize("target", ["zoo/nets/small.py", "zoo.nets.small", "zoo.nets.small:net.fc"])
def test_a_file_inside_a_package(report, target):
    Path("zoo/nets").mkdir(parents=True)
    Path("zoo/__init__.py").touch()
    Path("zoo/layers.py").write_text(PRELUDE + NET)
    Path("zoo/nets/small.py").write_text("from ..layers import Net\nnet = Net()")
    status, out, err = report("", target=target)
    assert status == 0, err
    assert "graph form" in out


def test_a_file_that_wants_more_of_cuda_goes_its_way_without(report):
    status, out, err = report("if torch.cuda.is_available():\n    torch.cuda.get_device_properties(0)\n" + NET)
    assert status == 0, err
    assert "masks[0]" in out


def test_an_interrupt_ends_quietly(report):
    assert report("raise KeyboardInterrupt") == (130, "", "fxdp report: interrupted\n")


def test_a_closed_pipe_ends_quietly():
    program = """
        import os, sys
        from fxdp import cli
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        cli.report.run = lambda options: print("row")
        sys.exit(cli.main(["report", "model.py"]))
    """
    done = python("-c", textwrap.dedent(program))
    assert (done.returncode, done.stderr) == (141, "")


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
