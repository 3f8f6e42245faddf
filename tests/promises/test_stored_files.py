"""What each release stored still opens, and gives the values that it gave then. See ``fixtures/make.py``."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxdp
from tests.fixtures.make import OPTIONS, lowered_results, new_model, new_optimizer
from tests.support import ROOT

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "fixtures").glob("*/checkpoint.pt"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def assert_training_goes_on(net, folder):
    step, optimizer = torch.load(folder / "next_step.pt"), new_optimizer(net)
    optimizer.load_state_dict(torch.load(folder / "checkpoint.pt")["optimizer"])
    loss, output = net(step["x"], labels=step["labels"])
    loss.backward()
    optimizer.step()
    assert_close((loss, output, net.state_dict()), (step["loss"], step["output"], step["after"]))


def test_the_first_release_is_kept():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.parametrize("saved_by", ["net", "data_parallel"])
def test_checkpoint(folder, saved_by):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    net = fxdp.parallelize(new_model(), ["cpu"] * 2, criterion, **OPTIONS)
    net.load_state_dict(torch.load(folder / "checkpoint.pt")[saved_by])
    assert_training_goes_on(net, folder)


def test_checkpoint_needs_no_fxdp(folder):
    model, step = new_model(), torch.load(folder / "next_step.pt")
    model.load_state_dict(torch.load(folder / "checkpoint.pt")["net"])
    assert_close(model(step["x"]), step["output"])


def test_pickled_parallel_module(folder):
    net = torch.load(folder / "parallel_module.pt", weights_only=False)
    assert type(net) is fxdp.ParallelModule
    assert {name: getattr(net._dispatcher.options, name) for name in OPTIONS} == OPTIONS
    assert_training_goes_on(net, folder)
    assert (fxdp.report(net).form, fxdp.report(net).devices) == ("graph", ("cpu", "cpu"))


def test_pickled_data_parallel(folder):
    net, step = torch.load(folder / "data_parallel.pt", weights_only=False), torch.load(folder / "next_step.pt")
    assert type(net) is fxdp.DataParallel
    assert_close(net.state_dict(), torch.load(folder / "checkpoint.pt")["data_parallel"])
    assert_close(net(step["x"]), step["output"])


def test_pickled_lowered_module(folder):
    module, stored = torch.load(folder / "lowered.pt", weights_only=False), torch.load(folder / "lowered_results.pt")
    assert_close(lowered_results(module, stored["x"]), stored["results"])


def test_json_report(folder):
    text = (folder / "report.json").read_text()
    report, stored = fxdp.Report.from_json(text), json.loads(text)
    assert (report.form, report.devices, report.spread) == ("graph", ("vdev:0", "vdev:1"), 1.0)
    assert (report.stock.result, report.fxdp.result) == ("crashes", "agrees")
    assert ("lower attributes", "spirals[0]") in [row[:2] for row in report.rows]
    assert "spirals" in str(report)
    assert_holds(json.loads(report.to_json()), {name: value for name, value in stored.items() if name != "version"})


def assert_holds(written, stored):
    """A reader of the old document finds all of it in the new one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(written[key], value)
    elif isinstance(stored, list):
        for pair in zip(written, stored, strict=True):
            assert_holds(*pair)
    else:
        assert written == stored
