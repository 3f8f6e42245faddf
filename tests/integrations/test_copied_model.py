"""A framework that trains a model of its own making, as Ultralytics does, is reached through its callback."""

import copy
import pickle
import types

import torch
from torch import nn

import fxdp
from fxdp import virtual
from tests.integrations.support import shared_by
from tests.promises.test_docs import blocks
from tests.support import ROOT
from tests.support.parity import assert_same

LINES = next(block for block in blocks(ROOT / "docs" / "frameworks.md", "python") if "yolo" in block)


class Detector(nn.Module):
    """It takes a batch dict and returns a loss, whose code reads a tensor's values."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 2, 1))

    def forward(self, batch):
        scores = self.body(batch["img"])[batch["batch_idx"]].mean((2, 3))
        return (scores - batch["cls"]).square().sum() / max(batch["cls"].sum().tolist(), 1)


class Framework:
    """Rebuilds the model, makes an EMA copy and an optimizer, runs the callbacks, trains, and pickles a copy."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.model, self._device, self._callbacks = Detector(), device, {}

    def add_callback(self, event, callback):
        self._callbacks[event] = callback

    def train(self, batch, **_):
        (model := Detector().to(self._device)).load_state_dict(self.model.state_dict())
        self.trainer = types.SimpleNamespace(model=model, ema=copy.deepcopy(model))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        self._callbacks.get("on_train_start", id)(self.trainer)
        for _ in range(3):
            data = {"img": torch.rand(batch, 3, 5, 5), "batch_idx": torch.randint(batch, (5,)), "cls": torch.rand(5, 2)}
            optimizer.zero_grad()
            model({name: tensor.to(self._device) for name, tensor in data.items()}).backward()
            optimizer.step()
            for average, weight in zip(self.trainer.ema.parameters(), model.parameters(), strict=True):
                average.detach().lerp_(weight.detach(), 0.5)
        self.checkpoint = pickle.dumps(copy.deepcopy(model).cpu())

    def results(self):
        return dict(self.trainer.model.state_dict()), dict(self.trainer.ema.state_dict())


def test_the_manuals_callback_spreads_the_model_that_is_trained(devices):
    (plain := Framework(devices[0])).train(batch=16)
    yolo = Framework(devices[0])
    with shared_by(devices):
        exec(LINES, {"yolo": yolo, "fxdp": fxdp})
    assert_same(yolo.results(), plain.results())
    assert b"fxdp." not in yolo.checkpoint


def test_the_report_shows_that_the_given_model_was_never_called(devices):
    yolo = Framework(devices[0])
    fxdp.parallelize_(yolo.model, devices)
    virtual.products.clear()
    yolo.train(batch=16)
    assert set(virtual.products) == {0} and "no batch has been split yet" in str(fxdp.report(yolo.model))
