"""The package installs outside the checkout and works beside a user's own ``passes.py``."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

MODEL = """
import torch
import passes

model = torch.nn.Linear(passes.WIDTH, 2)
example_inputs = (torch.ones(4, passes.WIDTH),)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture
def source(tmp_path):
    """What a build needs, as git leaves it on a system without symbolic links."""
    copy = tmp_path / "source"
    for folder in ("fxdp", "passes"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("passes", "__pycache__"))
    (copy / "fxdp" / "passes").write_text("../passes")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", source.parent, source)
    return next(source.parent.glob("fxdp-*.whl"))


def git_url(source):
    (source / "fxdp" / "passes").unlink()
    (source / "fxdp" / "passes").symlink_to("../passes")
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -q -m test"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installs_and_reports(source, tmp_path, package):
    site, project = tmp_path / "site", tmp_path / "project"
    options = "-q", "--no-deps", "--no-build-isolation", "--target", site
    run(sys.executable, "-m", "pip", "install", *options, package(source))
    installed = {path.relative_to(site / "fxdp") for path in (site / "fxdp").rglob("*.py")}
    written = {path.relative_to(ROOT) for path in (ROOT / "passes").rglob("*.py")}
    written |= {path.relative_to(ROOT / "fxdp") for path in (ROOT / "fxdp").rglob("*.py")}
    assert installed == written
    assert (site / "fxdp" / "py.typed").exists()
    assert not (site / "passes").exists()

    project.mkdir()
    (project / "passes.py").write_text("WIDTH = 3")
    (project / "model.py").write_text(MODEL)
    where = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import fxdp; print(fxdp.__file__)", **where).startswith(str(site))
    assert "graph form" in run(sys.executable, "-m", "fxdp", "report", "model.py", **where)
