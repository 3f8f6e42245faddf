import inspect
import sys
import textwrap
from pathlib import Path

import pytest

from fxdp.cli import main
from tests.support.commands import PRELUDE


@pytest.fixture
def report(devices, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch each time, and undoes what it changes."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments, target="model.py"):
        Path("model.py").write_text(PRELUDE + textwrap.dedent(source))
        status = main(["report", target, *arguments])
        return status, *capsys.readouterr()

    yield run
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), vars(module).get("__path__")] if inspect.ismodule(module) else []
        if name.partition(".")[0] in ("model", "zoo") and str(tmp_path) in str(places):
            del sys.modules[name]


@pytest.fixture
def command(devices, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(name, source, *arguments):
        path = source if isinstance(source, Path) else tmp_path / "model.py"
        if path is not source:
            path.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))
        return main([name, str(path), *arguments]), *capsys.readouterr()

    return run
