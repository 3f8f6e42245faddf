import pytest
import torch

from fxdp.errors import CaptureError
from fxdp.passes.meta import Meta
from fxdp.passes.normalize.record_modes import apply_modes, record_modes
from fxdp.runtime.modes import Mode
from tests.support.programs import after, calls, node_named


def switching(self, x):
    with torch.no_grad():
        x = x.sin()
    with torch.autocast("cpu", torch.bfloat16):
        x = self.a(x)
    return x.cos()


def test_switches_become_a_mode_on_each_node():
    program, _ = after(record_modes, switching)
    assert calls(program.graph.nodes) == ["sin", "linear", "cos"]
    modes = [Meta(node_named(program.graph, name)).mode for name in ("sin", "linear", "cos")]
    assert modes == [Mode(grad=False), Mode(autocasts=(("cpu", torch.bfloat16, True),)), None]


def test_applying_a_mode_renames_the_device_type_of_autocast():
    program, _ = after(record_modes, switching)
    apply_modes(program.graph, {"cpu": "cuda"})
    assert calls(program.graph.nodes) == ["sin_in_no_grad", "linear_in_autocast", "cos"]
    assert node_named(program.graph, "linear_in_autocast").target.mode.autocasts == (("cuda", torch.bfloat16, True),)


def test_turning_gradients_on_against_the_caller_is_refused():
    def forward(self, x):
        with torch.enable_grad():
            return self.a(x)

    with torch.no_grad(), pytest.raises(CaptureError, match="turns gradients on"):
        after(record_modes, forward)
