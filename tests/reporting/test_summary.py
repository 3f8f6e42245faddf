"""The first lines of a real net's report: whether it is spread, how its calls went, and what to change."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp.reporting.paths import short_path

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")

BRANCHING = """
from torch import nn

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""


def summary(net):
    lines = str(fxdp.report(net)).partition("\n\n")[0].replace("\n  ", " ").splitlines()
    return dict(line.split(": ", 1) for line in lines)


def batch(rows, devices):
    return torch.randn(rows, 4).to(devices[0])


def test_the_summary_follows_a_whole_run(devices):
    net = fxdp.parallelize(nn.Linear(4, 4), devices)
    assert summary(net) == {"Spread": "no batch has been split yet"} and fxdp.report(net).calls == {}
    net(batch(7, devices))
    first = fxdp.report(net)
    assert summary(net)["Spread"] == "yes, 100% of the multiply-adds" and first.advice == "nothing"

    net(batch(7, devices)), net(batch(1, devices))
    assert summary(net)["Spread"] == "not in the latest call" and "most calls were spread" in summary(net)["To change"]

    for rows in (1, 1, 1, 7):
        net(batch(rows, devices))
    assert summary(net)["Calls"] == "4 on one device, 3 in graph form"
    assert summary(net)["To change"].startswith("use a larger batch. Most calls ran on one device")

    net.cpu()(torch.randn(7, 4))
    assert fxdp.report(net).calls == {"graph": 3, "single": 5} and first.calls == {"graph": 1}


def test_a_call_that_raises_or_is_recomputed_does_not_count(devices):
    net = fxdp.parallelize(nn.Linear(4, 4), devices, example_inputs=(batch(7, devices),))
    with pytest.raises(RuntimeError):
        net(torch.randn(7, 5).to(devices[0]))
    assert fxdp.report(net).calls == {}
    checkpoint(lambda x: net(x).sin(), batch(7, devices), use_reentrant=False).sum().backward()
    assert fxdp.report(net).calls == {"graph": 1}


WAYS = {
    "drop-in": (lambda model, devices: fxdp.DataParallel(model, devices), "graph"),
    "function": (lambda model, devices: fxdp.parallelize(lambda x: model(x), devices), "graph"),
    "in place": (fxdp.parallelize_, "graph"),
    "eager": (lambda model, devices: fxdp.parallelize(model, devices, capture="eager"), "replica"),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_call_counts_a_call_once(devices, released, way):
    wrap, form = WAYS[way]
    net = wrap(nn.Linear(4, 4).to(devices[0]), devices)
    net(batch(6, devices)), net(batch(6, devices))
    assert fxdp.report(net).calls == {form: 2} and summary(net)["Spread"].startswith("yes")


def test_calls_of_parts_and_of_a_moved_model_count(devices, released):
    model = fxdp.parallelize_(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), devices)
    model[0](batch(7, devices))
    model.cpu()(torch.randn(7, 4))
    assert fxdp.report(model).calls == {"islands": 1, "single": 1}


class Pairwise(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).flip(0)
        wide = hidden.repeat(1, 16)
        return (wide @ wide.T).softmax(0) @ wide


def test_the_advice_names_the_line_that_keeps_the_most_work(devices):
    net = fxdp.parallelize(Pairwise(4, 4), devices)
    net(batch(7, devices))
    line = Pairwise.forward.__code__.co_firstlineno + 3
    assert summary(net)["Spread"].startswith("partly, ")
    assert summary(net)["To change"].startswith(f"rewrite the code at test_summary.py:{line} ")


def test_the_advice_names_the_package_whose_code_is_opened(devices, tmp_path):
    path = tmp_path / "site-packages" / "zoo" / "blocks.py"
    path.parent.mkdir(parents=True)
    path.write_text(BRANCHING)
    spec = importlib.util.spec_from_file_location(__name__, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    net = fxdp.parallelize(module.Branching(4, 4), devices, example_inputs=(batch(7, devices),))
    assert summary(net)["Spread"] == "not known before the first call" and "To change" not in summary(net)
    net(batch(7, devices))
    assert fxdp.report(net).reason.endswith("(zoo/blocks.py:6)")
    assert "torch.where" in summary(net)["To change"] and summary(net)["To change"].endswith("at zoo/blocks.py:6")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/me/project/models/net.py", "net.py"),
        ("/usr/lib/python3/dist-packages/six.py", "six.py"),
        ("/env/site-packages/timm/models/resnet.py", "timm/models/resnet.py"),
        ("/env/site-packages/ultralytics/nn/modules/head.py", "ultralytics/.../head.py"),
    ],
)
def test_short_paths(path, expected):
    assert short_path(path) == expected


def test_a_package_that_is_installed_as_editable_is_named(tmp_path):
    for folder in (tmp_path / "zoo", tmp_path / "zoo" / "layers"):
        folder.mkdir()
        (folder / "__init__.py").touch()
    assert short_path(str(tmp_path / "zoo" / "layers" / "conv.py")) == "zoo/layers/conv.py"
