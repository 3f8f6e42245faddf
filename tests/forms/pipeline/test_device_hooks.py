"""The hooks of a ``device_map`` are traced, although accelerate marks them as not to be."""

import inspect

import pytest

import fxdp
from tests.forms.pipeline.support import assert_pipelines_like_one_device, chain_of, in_order

hooks = pytest.importorskip("accelerate.hooks")


@pytest.fixture
def hidden_hooks(monkeypatch):
    """Hide the methods that accelerate 1.15 hides, whichever release is installed."""
    for name in ("pre_forward", "post_forward"):
        method = inspect.unwrap(getattr(hooks.AlignDevicesHook, name))
        monkeypatch.setattr(hooks.AlignDevicesHook, name, hooks._compiler_disable(method))


def with_hooks(model, devices):
    for layer, device in zip((model.a, model.b, model.c), devices, strict=True):
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(device))
    hooks.add_hook_to_module(model.b, hooks.AlignDevicesHook(devices[1]), append=True)  # makes a sequence
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook(devices[0], io_same_device=True))


def test_hooks_that_only_move_tensors_do_not_end_the_capture(devices, hidden_hooks):
    model = assert_pipelines_like_one_device(chain_of(in_order), devices, place=with_hooks, rows=(7, 12))
    assert fxdp.report(model).reason == "captured as one graph"
