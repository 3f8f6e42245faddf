"""Deleting a net frees the model, the batch and the replicas at once, however its traces went."""

import gc
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")


def branches(self, x):
    hidden = self.layer(x)
    return self.layer(hidden if hidden.sum() > 0 else -hidden)


def loops_over_rows(self, x):
    return torch.stack([row * 2 for row in self.layer(x)])


def logs(self, x):
    logging.getLogger("model").debug("%s rows", len(x))
    return self.layer(x)


def handles_an_error(self, x):
    try:
        return self.layer(x).index_select(1, (x[0] * 0 + 9).long())
    except (IndexError, RuntimeError):
        return self.layer(x)


def checkpoints(self, x):
    return checkpoint(branches, self, x, use_reentrant=False)


def opened_loss(output, target):
    return (output - target).abs().sum() * (1 if target.sum() > 0 else 2)


def as_function(model, devices):
    model.to(devices[0])
    return fxdp.parallelize(lambda x: model(x), devices)


def released(model, devices):
    fxdp.parallelize_(model, devices)
    return model


CASES = {
    "one graph with a message": (logs, fxdp.parallelize),
    "islands": (branches, fxdp.parallelize),
    "a tied batch size": (loops_over_rows, fxdp.parallelize),
    "an operator raises": (handles_an_error, fxdp.parallelize),
    "checkpoint": (checkpoints, fxdp.parallelize),
    "criterion": (logs, lambda model, devices: fxdp.parallelize(model, devices, opened_loss)),
    "function": (branches, as_function),
    "in place": (branches, released),
    "drop-in": (branches, lambda model, devices: fxdp.DataParallel(model.to(devices[0]), devices)),
    "replica": (branches, lambda model, devices: fxdp.parallelize(model, devices, capture="eager")),
}


@pytest.fixture
def collector():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


def survivors(name, devices):
    """Train for two steps, drop everything, and name what is still alive."""
    forward, wrap = CASES[name]
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.layer = nn.Linear(4, 4)
    net, watched = wrap(model, devices), {"model": weakref.ref(model)}
    for step in range(2):
        x = torch.randn(7, 4).to(devices[0])
        net(x, **{"target": x} if name == "criterion" else {}).sum().backward()
        watched[f"batch {step}"] = weakref.ref(x)
    watched["weight"] = weakref.ref(model.layer.weight.untyped_storage())
    if isinstance(net, fxdp.ParallelModule):
        watched["replicas"] = weakref.ref(net._dispatcher._resources.weights)
    if name == "in place":
        fxdp.release(model)
    del net, model, x
    return [name for name, reference in watched.items() if reference() is not None]


@pytest.mark.parametrize("name", CASES)
def test_with_the_collector_off(devices, collector, name):
    gc.disable()
    assert survivors(name, devices) == [] and not gc.isenabled()


@pytest.mark.parametrize("name", ["one graph with a message", "islands"])
def test_with_a_collector_that_would_age_the_traces_objects(devices, collector, name):
    gc.set_threshold(100, 1, 10**9)
    assert survivors(name, devices) == [] and gc.isenabled()


def test_the_collector_is_on_again_after_an_error(devices):
    net = fxdp.parallelize(nn.Linear(4, 4), devices)
    with pytest.raises(RuntimeError):
        net(torch.randn(7, 5).to(devices[0]))
    assert gc.isenabled()
