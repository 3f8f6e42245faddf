import copy
import io
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.parity import assert_same, backward_from, gradients, layers, model_of


class Awkward(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.device, self.masks = torch.device(device), {"even": [torch.rand(4, device=device)]}
        self.finish = types.MethodType(lambda self, x: x * self.masks["even"][0], self)
        self.to(device)

    def forward(self, x, extra=None, scale=2):
        with torch.no_grad():
            offset = torch.ones(x.size(0), 4, device=self.device) * self.linear.bias
        hidden = checkpoint(self.linear, x, use_reentrant=False) + offset + (extra["shift"] if extra else 0)
        return {"out": self.finish(self.norm(hidden)) * scale, "more": [hidden, x.size(0), "text"]}


def assert_same_step(module, twin, *args, **kwargs):
    results = []
    for each in (module, twin):
        each.zero_grad()
        output = each(*args, **kwargs)
        backward_from(output)
        results.append((output, list(gradients(each).values()), list(each.state_dict().values())))
    assert_same(*results)


def lowered_beside_twin(*args, **kwargs):
    torch.manual_seed(0)
    model = Awkward()
    torch.manual_seed(0)
    return fxdp.lower(model, *args, **kwargs), Awkward()


@pytest.mark.parametrize("example_rows", [1, 5])
def test_follows_mode_and_batch_size(example_rows):
    lowered, twin = lowered_beside_twin(torch.randn(example_rows, 4))
    assert isinstance(lowered, torch.fx.GraphModule)
    for training, rows in [(True, 5), (False, 1), (True, 3), (False, 8)]:
        assert_same_step(lowered.train(training), twin.train(training), torch.randn(rows, 4))


def test_nested_and_keyword_arguments():
    lowered, twin = lowered_beside_twin(torch.randn(5, 4), {"shift": torch.randn(5, 4)}, scale=3)
    assert_same_step(lowered, twin, torch.randn(6, 4), extra={"shift": torch.randn(6, 4)}, scale=3)


def test_hidden_tensors_become_non_persistent_buffers_and_the_model_is_untouched():
    model = Awkward()
    model.norm.eval()
    before = copy.deepcopy(model.state_dict())
    lowered = fxdp.lower(model, torch.randn(5, 4))
    assert any(buffer is model.masks["even"][0] for buffer in lowered.buffers())
    assert list(lowered.state_dict()) == list(before)
    assert lowered.linear.weight is model.linear.weight
    assert_same(model.state_dict(), before)
    assert (model.training, model.norm.training) == (True, False)


def test_lowered_on_the_cpu_then_run_by_stock_data_parallel(devices):
    lowered = fxdp.lower(model_of(lambda self, x: layers(self, x * torch.arange(4.0)))("cpu"), torch.randn(5, 4))
    x = torch.randn(7, 4)
    expected = lowered(x)
    fxdp.virtual.products.clear()
    torch.testing.assert_close(nn.DataParallel(lowered.to(devices[0]), [0, 1, 2])(x).cpu(), expected)
    assert all(fxdp.virtual.products[index] for index in range(3))


def test_no_grad_block_leaves_the_callers_mode_alone():
    lowered, _ = lowered_beside_twin(torch.randn(5, 4))
    with torch.no_grad():
        assert not lowered(torch.randn(5, 4))["out"].requires_grad


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_still_follow_the_mode(duplicate):
    lowered, twin = lowered_beside_twin(torch.randn(5, 4))
    other = duplicate(lowered)
    assert other.linear.weight is not lowered.linear.weight
    assert_same_step(other.eval(), twin.eval(), torch.randn(3, 4))
    assert_same_step(other.train(), twin.train(), torch.randn(3, 4))


def test_arguments_that_the_trace_does_not_cover_raise():
    lowered, _ = lowered_beside_twin(torch.randn(5, 4), scale=3)
    with pytest.raises(fxdp.FxdpError, match="scale=3, not 4"):
        lowered(torch.randn(5, 4), scale=4)
    with pytest.raises(fxdp.FxdpError, match="lowered for x="):
        lowered(torch.randn(5, 2, 4), scale=3)


def test_a_branch_on_the_batch_size_is_checked():
    model = model_of(lambda self, x: self.a(x) if x.size(0) > 4 else F.relu(x))("cpu")
    lowered = fxdp.lower(model, torch.randn(6, 4))
    assert_same_step(lowered, model, torch.randn(9, 4))
    with pytest.raises(fxdp.FxdpError, match="rows > 4"):
        lowered(torch.randn(3, 4))


@pytest.mark.parametrize(
    "effect", [lambda self: setattr(self, "calls", self.calls + 1), lambda self: self.log.append(1)]
)
def test_side_effects_are_refused_and_do_not_happen(effect):
    model = model_of(lambda self, x: (effect(self), self.a(x))[1], calls=lambda _: 0, log=lambda _: [])("cpu")
    with pytest.raises(fxdp.FxdpError, match=r"a graph would drop that.*fxdp.parallelize"):
        fxdp.lower(model, torch.randn(5, 4))
    assert (model.calls, model.log) == (0, [])
