import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp.runtime.stored_callables import find, storable
from tests.support.parity import assert_same, backward_from, gradients, layers, model_of, saved_and_loaded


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


def test_an_example_that_is_given_twice_or_held_by_the_model_is_an_argument_of_its_own():
    x, y, z = torch.randn(3, 6, 4)
    model = model_of(lambda self, x, y: self.a(x) - y * self.held[0].sum(), held=lambda _: [x])("cpu")
    assert_same_step(fxdp.lower(model, x, x), model, y, z)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, saved_and_loaded])
def test_a_part_in_another_mode_than_the_graph_raises(duplicate):
    lowered, twin = lowered_beside_twin(x := torch.randn(5, 4))
    lowered.norm.eval()
    lowered = duplicate(lowered)
    with pytest.raises(fxdp.FxdpError, match="'norm' is in eval mode"):
        lowered(x)
    assert_same_step(lowered.train(), twin, x)


def test_a_part_that_was_frozen_stays_so_under_stock_data_parallel(devices):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()), torch.randn(6, 4)
    expected, lowered = model(x), fxdp.lower(model, x)
    parallel = nn.DataParallel(lowered.to(devices[0]), [0, 1]).eval().train()
    torch.testing.assert_close(parallel(x).cpu(), expected)
    lowered.get_submodule("1").train()
    with pytest.raises(fxdp.FxdpError, match="'1' is in training mode"):
        parallel(x)


def test_returned_shapes_follow_the_batch():
    def forward(self, x):
        return self.a(x), x.shape, {"sizes": [x.size(), x.shape[0], self.b(x).repeat(2, 1).shape]}, self.a.weight.shape

    model, x = model_of(forward)("cpu"), torch.randn(7, 4)
    output = fxdp.lower(model, torch.randn(4, 4))(x)
    assert output[1:] == ((7, 4), {"sizes": [(7, 4), 7, (14, 3)]}, (4, 4))
    assert type(output[1]) is type(output[2]["sizes"][2]) is torch.Size


def test_dtypes_of_arguments_and_weights_are_checked():
    model = model_of(lambda self, x: self.a(x.to(self.a.weight.dtype)))("cpu")
    lowered = fxdp.lower(model, x := torch.randn(5, 4))
    with pytest.raises(fxdp.FxdpError, match=r"x=\(torch.float32.*not \(torch.float64"):
        lowered(x.double())
    with pytest.raises(fxdp.FxdpError, match=r"a.weight as torch.float32, not torch.float64"):
        lowered.double()(x)


def test_changes_that_forward_undoes_are_no_side_effects():
    def forward(self, x):
        before, self.busy, self.current = self.current, True, x
        self.stack.append(x)
        output = self.a(self.stack.pop()) + self.current
        self.busy, self.current = False, before
        return output

    model = model_of(forward, busy=lambda _: False, current=lambda _: {"a": 1}, stack=lambda _: ["top"])("cpu")
    assert_same_step(fxdp.lower(model, torch.randn(5, 4)), model, torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_a_changed_attribute_is_named_by_its_path():
    with pytest.raises(fxdp.FxdpError, match=r"forward changes model\.0\.weight,"):
        fxdp.lower(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))), torch.randn(5, 4))


@torch.library.custom_op("fxdp_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


tripled.register_fake(torch.empty_like)
tripled.register_autograd(lambda ctx, grad: 3 * grad)


class PooledInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.ops.aten.neg.default(x))
    backward = staticmethod(lambda ctx, grad: -F.max_pool1d(grad, 1))


def unnameable_calls(self, x, y):
    """Pickle cannot name max pooling, operators, or the assertion that both arguments have as many rows."""
    hidden = F.max_pool1d(self.a(x), 2).repeat(1, 2) + F.adaptive_max_pool1d(y, 4)
    with torch.no_grad():
        level = F.max_pool1d(x, 4) + torch.ops.aten.sin(x)
    hidden = self.norm(self.gru(hidden[None])[0][0] + level)
    return PooledInBackward.apply(tripled(hidden)).contiguous(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_pickle_keeps_calls_that_pickle_cannot_name(is_checkpointed):
    def forward(self, x, y):
        if is_checkpointed:
            return checkpoint(unnameable_calls, self, x, y, use_reentrant=False)
        return unnameable_calls(self, x, y)

    model = model_of(forward, gru=lambda _: nn.GRU(4, 4), norm=lambda _: nn.BatchNorm1d(4))("cpu")
    lowered = fxdp.lower(model, torch.randn(5, 4), torch.randn(5, 4))
    loaded = pickle.loads(pickle.dumps(saved_and_loaded(lowered)))
    for training in (True, False):
        assert_same_step(loaded.train(training), model.train(training), torch.randn(6, 4), torch.randn(6, 4))
    assert_same_step(lowered.eval(), loaded, torch.randn(3, 4), torch.randn(3, 4))


def test_every_function_and_constant_of_torch_can_be_stored():
    functions = [function for group in torch.overrides.get_overridable_functions().values() for function in group]
    functions = [function for function in functions if function.__name__ != "__get__"]  # graphs call getattr instead
    # torch caches this list, perhaps from a time when virtual devices had replaced some of the functions.
    functions = [function for function in functions if "virtual_devices" not in getattr(function, "__qualname__", "")]
    assert len(functions) > 1000
    constants = [torch.channels_last, torch.preserve_format, torch.sparse_coo, torch.strided, slice(1, None), ...]
    assert saved_and_loaded(list(map(storable, functions + constants))) == functions + constants


def test_a_missing_operator_is_named_when_a_module_is_loaded():
    with pytest.raises(fxdp.FxdpError, match=r"calls torch\.ops\.fxdp_tests\.absent\.default.*Import the code"):
        find("torch:ops.fxdp_tests.absent.default", "torch")
