"""What each release stored still opens, and gives the values that it gave then. See ``fixtures/make.py``."""

import json
import pickletools
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxdp
from tests.fixtures.make import OPTIONS, lowered_results, new_model, new_optimizer, sequence_results
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"

# What the pickles of past releases refer to. Each must stay in its module, and take the arguments that it took then.
STORED_NAMES = {
    "fxdp.compat.encoding": {"DataParallelCriterion", "DataParallelModel", "PerDevice"},
    "fxdp.compat.parallel": {"DataParallel"},
    "fxdp.function": {"_restore"},
    "fxdp.module": {"_restore"},
    "fxdp.options": {"Options"},
    "fxdp.runtime.lowered": {
        "Like",
        "_Name",
        "_restore",
        "check_argument",
        "check_dtypes",
        "check_rows",
        "part",
        "size",
    },
    "fxdp.runtime.modes": {"Checkpointed", "InMode", "Mode", "apply_function", "as_leaf"},
    "fxdp.runtime.ops.batchnorm": {"batch_norm"},
    "fxdp.runtime.ops.recurrent": {"run_layer"},
}


def folders_with(name):
    return sorted(path.parent for path in FIXTURES.glob(f"*/{name}"))


def for_folders_with(name):
    return pytest.mark.parametrize("folder", folders_with(name), ids=lambda folder: folder.name)


@pytest.fixture(params=folders_with("checkpoint.pt"), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def names_in(path):
    """The module and the name of each class or function that a file from ``torch.save`` refers to."""
    with zipfile.ZipFile(path) as archive:
        code = archive.read(f"{path.stem}/data.pkl")
    return {tuple(argument.split()) for opcode, argument, _ in pickletools.genops(code) if opcode.name == "GLOBAL"}


def assert_training_goes_on(net, folder):
    step, optimizer = torch.load(folder / "next_step.pt"), new_optimizer(net)
    optimizer.load_state_dict(torch.load(folder / "checkpoint.pt")["optimizer"])
    loss, output = net(step["x"], labels=step["labels"])
    loss.backward()
    optimizer.step()
    assert_close((loss, output, net.state_dict()), (step["loss"], step["output"], step["after"]))


def test_past_releases_are_kept():
    assert {"0.1.0", "b108781"} <= {folder.name for folder in folders_with("checkpoint.pt")}


def test_the_files_use_every_name_that_must_stay():
    used = {(module, name) for path in FIXTURES.glob("*/*.pt") for module, name in names_in(path)}
    listed = {(module, name) for module, names in STORED_NAMES.items() for name in names}
    assert {(module, name) for module, name in used if module.startswith("fxdp")} == listed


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


@for_folders_with("lowered_sequences.pt")
def test_pickled_lowered_module_with_recurrent_layers_and_modes(folder):
    module = torch.load(folder / "lowered_sequences.pt", weights_only=False)
    stored = torch.load(folder / "lowered_sequences_results.pt")
    # The kernels of recurrent layers round differently from one processor to another.
    assert_close(sequence_results(module, stored["batch"]), stored["results"], rtol=1e-4, atol=1e-4)
    with pytest.raises(fxdp.FxdpError, match="rows <= 100"):
        module({"steps": torch.zeros(101, 3, 4)})


@for_folders_with("other_wrappers.pt")
def test_pickled_function_and_encoding_pair(folder):
    stored = torch.load(folder / "other_wrappers.pt", weights_only=False)
    function, model, criterion, x, y = (stored[name] for name in ("function", "model", "criterion", "x", "y"))
    losses = function(model.module, x, y), criterion(model(x), y), criterion(stored["outputs"], y)
    assert_close(losses, (stored["loss"],) * 3)
    assert (fxdp.report(function).form, fxdp.report(function).devices) == ("graph", ("cpu", "cpu"))


@for_folders_with("in_place.pt")
def test_pickled_model_that_was_parallel_in_place(folder):
    model, stored = (torch.load(folder / name, weights_only=False) for name in ("in_place.pt", "other_wrappers.pt"))
    assert type(model) is nn.Linear
    assert_close(nn.functional.mse_loss(model(stored["x"]), stored["y"]), stored["loss"])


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
