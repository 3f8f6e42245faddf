"""``compile=True`` changes no result. Inductor needs a C++ compiler on the CPU, and Triton on a GPU."""

import copy
import gc
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import _torch
from fxdp.runtime.launch.chunk import Chunk
from fxdp.runtime.launch.compiled_call import CompiledCall
from tests.support.cards import CARDS
from tests.support.compiling import skip_kernels, watch_compilations
from tests.support.costs import change_costs
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxdp.FxdpWarning")]


@pytest.fixture
def compiling_devices(monkeypatch):
    """GPUs, for which Inductor generates kernels. On the CPU only `test_inductors_own_kernels` waits for those."""
    if not torch.cuda.is_available():
        skip_kernels(monkeypatch)
    return [torch.device("cuda", card) for card in CARDS] if torch.cuda.is_available() else [torch.device("cpu")] * 2


@pytest.fixture
def compiled(monkeypatch):
    return watch_compilations(monkeypatch)


def all_have_run(compiled):
    return bool(compiled) and all(compilation.calls for compilation in compiled)


def test_virtual_devices_run_the_graph_as_it_is(devices, compiled):
    assert_trains_like_one_device(model_of(layers), devices, compile=True)
    assert not compiled


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductors_own_kernels(compiled, caplog):
    """Each compilation serves all devices, and both sizes of a shard."""
    caplog.set_level("INFO", "fxdp")
    devices = [torch.device("cuda", card) for card in CARDS] if torch.cuda.is_available() else [torch.device("cpu")] * 2
    build = model_of(lambda self, x: self.norm(self.a(x).tanh()).tanh(), norm=lambda _: nn.BatchNorm1d(4))
    assert_trains_like_one_device(build, devices, rows=(13, 13, 13, 9, 13), compile=True, tolerance=1e-3)
    assert [set(own.calls) for own in compiled] == [set(devices)] * 2  # the work before and after the exchange
    assert caplog.text.count("finished compiling") == len(compiled)


class Layer(nn.Module):
    def __init__(self, scale=2.0, rate=0.0):
        super().__init__()
        self.up, self.down, self.scale, self.rate = nn.Linear(4, 8), nn.Linear(8, 4), scale, rate

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), self.rate)) * self.scale


def stack_of(*settings, call=lambda layer, x: layer(x)):
    def forward(self, x):
        x = self.a(x)
        for layer in self.stack:
            x = call(layer, x)
        return x

    return model_of(forward, stack=lambda _: nn.ModuleList(Layer(**own) for own in settings))


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def test_like_layers_share_a_compilation_and_others_do_not(compiling_devices, compiled):
    build = stack_of({}, {}, {"scale": 3.0}, {})
    net = assert_trains_like_one_device(build, compiling_devices, rows=(6,) * 4, compile=True, tolerance=1e-3)
    assert len(compiled) == 2 and len(compiled[0].calls) == 3 * len(compiled[1].calls) > 0
    assert "4 x Layer" in str(fxdp.report(net))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(4, 48), nn.Linear(16, 4)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = (x[:, None, None, :, 0] > -1) | (torch.arange(x.shape[1], device=x.device) == 0)
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return x + self.out(attended.transpose(1, 2).flatten(2)) / x.shape[1]


def test_one_compilation_serves_every_length(compiling_devices, compiled):
    lengths = (own for own in [5, 7, 9, 7, 16, 3, 32, 16, 11, 3] for _ in ("twin", "net"))
    build = model_of(lambda self, x: self.stack(self.a(x)), stack=lambda _: nn.Sequential(Attending(), Attending()))
    inputs = lambda rows: (torch.randn(rows, next(lengths), 4),)  # noqa: E731
    assert_trains_like_one_device(build, compiling_devices, inputs, rows=(6,) * 10, compile=True, tolerance=1e-3)
    assert len(compiled) == 1 and len(compiled[0].calls) >= 2 * 5 * len(compiling_devices)


def test_one_compilation_serves_a_stride_that_varies_alone(compiling_devices, compiled):
    lengths = (own for own in range(5, 15) for _ in ("twin", "net"))
    build = model_of(lambda self, x: self.stack(self.a(x)[:, -1]), stack=lambda _: nn.Sequential(Layer(), Layer()))
    inputs = lambda rows: (torch.randn(rows, next(lengths), 4),)  # noqa: E731
    assert_trains_like_one_device(build, compiling_devices, inputs, rows=(6,) * 10, compile=True, tolerance=1e-3)
    assert all_have_run(compiled) and len(compiled) <= 3


def test_a_float_that_changes_in_each_step_costs_no_compilations(compiling_devices, compiled, monkeypatch):
    def anneal(model, step):
        model.temperature = 0.9**step

    change_costs(monkeypatch.setattr, uncompiled_calls=len(compiling_devices))
    build = model_of(lambda self, x: self.b(self.a(x).tanh()) / self.temperature)
    assert_trains_like_one_device(build, compiling_devices, rows=(6,) * 6, between=anneal, compile=True)
    assert len(compiled) == 1 and len(compiled[0].calls) >= 3 * len(compiling_devices)


def test_a_shape_that_comes_once_is_not_compiled(compiling_devices, compiled):
    assert_trains_like_one_device(stack_of({}, {}), compiling_devices, rows=(6, 6, 6, 12), compile=True, tolerance=1e-3)
    assert len(compiled) == 1


def runs_with_and_without_compile(model, devices, calls):
    for wanted in (True, False):
        torch.manual_seed(0)
        net, found = fxdp.parallelize(copy.deepcopy(model), devices, compile=wanted), []
        for call in calls:
            found.append(call(net, net.module, torch.ones(6, 4, device=devices[0])))
            found[-1].sum().backward()
        yield found, gradients(net)


def test_a_checkpointed_layer_with_dropout_saves_only_its_input_and_its_mask(compiling_devices, compiled, monkeypatch):
    saved, run = [], CompiledCall.backward

    def noting(self, grads):
        saved.append([(tuple(own.shape), own.dtype) for own in self.outputs[0].grad_fn.saved_tensors])
        return run(self, grads)

    monkeypatch.setattr(CompiledCall, "backward", noting)
    model = stack_of(*[{"rate": 0.5}] * 2, call=checkpointed)(compiling_devices[0])
    assert_same(*runs_with_and_without_compile(model, compiling_devices, [lambda net, _, x: net(x)] * 4), 1e-3)
    hidden = 6 // len(compiling_devices), 8
    assert len(compiled) == 1 and saved
    assert all([dtype for shape, dtype in own if shape == hidden] == [torch.bool] for own in saved)


def with_host_work(self, x):
    hidden = self.a(x).tanh()
    hidden = hidden.sin() * len(hidden[hidden[:, 0] > 0].cos())
    return self.b(hidden).tanh()


def writing_across_layers(self, x):
    x = self.a(x)
    for layer in self.stack:
        x += layer(x.tanh())
        x[:, 0].mul_(2)
    return x.sin()


def writing_after_an_exchange(self, x):
    hidden = self.a(x).exp() + 1
    hidden /= hidden.detach().mean(0)
    return self.b(hidden).relu_().sin()


sine_and_cosine = fxdp.per_sample(lambda x: (x.sin(), x.cos()), 0, (0, 0))


def using_several_results(self, x):
    first, second = sine_and_cosine(self.a(x))
    return self.b(first * second).tanh()


@pytest.mark.parametrize(
    "forward", [with_host_work, writing_across_layers, writing_after_an_exchange, using_several_results]
)
def test_what_cannot_be_compiled_runs_between_the_chunks(compiling_devices, compiled, forward):
    build = model_of(forward, stack=lambda _: nn.ModuleList([Layer(), Layer()]))
    assert_trains_like_one_device(build, compiling_devices, rows=(6,) * 4, compile=True, tolerance=1e-3)
    assert all_have_run(compiled)


def recurrent(self, x):
    outputs, (_, cell) = self.lstm(self.a(x).tanh().expand(3, -1, -1))
    return self.b(outputs[-1] * cell[0]).tanh()


def routed(self, x):
    experts, order = x[:, 0].gt(0).long().sort(stable=True)
    offsets = (experts[:, None] <= torch.arange(2, device=x.device)).sum(0, dtype=torch.int32)
    return F.grouped_mm(x[order].repeat(1, 4).bfloat16(), self.matrices.bfloat16(), offs=offsets).float().tanh()


@pytest.mark.parametrize("forward", [recurrent, routed])
def test_an_operators_stand_in_is_not_compiled_in_its_place(compiling_devices, compiled, monkeypatch, forward):
    change_costs(monkeypatch.setattr, rows_per_matrix=0)
    build = model_of(forward, lstm=lambda _: nn.LSTM(4, 4), matrices=lambda _: nn.Parameter(torch.randn(2, 16, 16) / 4))
    assert_trains_like_one_device(build, compiling_devices, rows=(6,) * 3, compile=True, tolerance=0.03)
    assert all_have_run(compiled)


def residual(self, x):
    hidden = self.first_norm(self.first(x)).relu_()
    out = self.second_norm(self.second(hidden))
    out += hidden
    return F.max_pool2d(out.relu_(), 2).view(len(x), -1), self.second(hidden).tanh()


def convolutions(**settings):
    first, second = (lambda _, inputs=inputs: nn.Conv2d(inputs, 8, 3, padding=1, bias=False) for inputs in (3, 8))
    norm = lambda _: nn.BatchNorm2d(8, **settings)  # noqa: E731
    return model_of(residual, first=first, second=second, first_norm=norm, second_norm=norm)


def images(rows):
    return (torch.randn(rows, 3, 4, 4) + 3,)


@pytest.mark.parametrize("settings", [{}, {"affine": False, "track_running_stats": False}, {"momentum": None}], ids=str)
def test_batchnorm_keeps_the_whole_batchs_statistics(compiling_devices, compiled, settings):
    options = {"rows": (7, 7, 7, 7, 1), "compile": True, "tolerance": 5e-3, "spread": False}
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_trains_like_one_device(convolutions(**settings), compiling_devices, images, **options)
    assert all_have_run(compiled)


@pytest.mark.parametrize("kind, shape", [(nn.BatchNorm1d, (6, 3, 4)), (nn.BatchNorm2d, (6, 2, 3, 4))])
def test_batchnorm_of_a_transposed_input_has_one_devices_layout(compiling_devices, kind, shape):
    build = model_of(lambda self, x: self.norm(self.a(x).transpose(1, -1)), norm=lambda _: kind(4))
    net = fxdp.parallelize(model := build(compiling_devices[0]), compiling_devices, compile=True)
    x = torch.randn(shape, device=compiling_devices[0])
    assert [net(x).stride() for _ in range(3)] == [model(x).stride()] * 3


def test_images_are_channels_last_only_where_nobody_sees_it(compiling_devices, compiled, monkeypatch):
    home, layouts, run = compiling_devices[0], set(), Chunk.forward

    def noting(self, *args):
        layouts.update(own.stride(1) == 1 for own in args if getattr(own, "shape", ())[1:] == (8, 4, 4))
        return run(self, *args)

    monkeypatch.setattr(Chunk, "forward", noting)
    twin = copy.deepcopy(model := convolutions()(home))
    net = fxdp.parallelize(model, compiling_devices, compile=True)
    for _ in range(4):
        x = images(6)[0].to(home)
        with torch.autocast(home.type, torch.bfloat16):
            ours, theirs = net(x), twin(x)
        for results in (ours, theirs):
            sum(own.float().square().mean() for own in results).backward()
        assert [own.stride() for own in ours] == [own.stride() for own in theirs]
        assert_same(ours, theirs, 0.1)
    assert all(
        (a.grad - b.grad).norm() < 0.1 * b.grad.norm()
        for a, b in zip(*map(nn.Module.parameters, (model, twin)), strict=True)
        if b.grad is not None
    )
    assert layouts == {True} and all_have_run(compiled)


class ViewingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(grad.shape[0], -1) * 2).view(grad.shape)


@pytest.mark.parametrize("first", [torch.tanh, ViewingGradient.apply])
def test_gradients_that_others_see_are_not_channels_last(compiling_devices, compiled, first):
    home = compiling_devices[0]
    model = model_of(lambda self, x: self.conv(first(x)).tanh(), conv=lambda _: nn.Conv2d(3, 8, 1))(home)
    net, x = fxdp.parallelize(model, compiling_devices, compile=True), images(6)[0].to(home).requires_grad_()
    for _ in range(3):
        with torch.autocast(home.type, torch.bfloat16):
            ours, theirs = (torch.autograd.grad(subject(x).float().sum(), x)[0] for subject in (net, model))
        assert ours.stride() == theirs.stride()
        assert_same(ours, theirs, 0.1)
    assert all_have_run(compiled)


def test_weights_travel_in_half_precision_to_compiled_code(compiling_devices, compiled):
    home = compiling_devices[0]
    net = fxdp.parallelize(stack_of({}, {})(home), compiling_devices, compile=True)
    for _ in range(4):
        with torch.autocast(home.type, torch.bfloat16):
            net(torch.ones(6, 4, device=home)).sum().backward()
    assert len(compiled) == 1
    assert net._dispatcher.program.broadcast.stage.casts.count(torch.bfloat16) == 5


def test_generated_code_is_given_another_gpus_index():
    source = "with torch.cuda._DeviceGuard({0}): torch.cuda.set_device({0}); stream0 = get_raw_stream({0}); "
    source += (
        "f(0, device=device(type='cuda', index={0}), index=0); g('cuda:{0}'); DeviceProperties(type='cuda', index={0})"
    )
    assert _torch.source_for_gpu(source.format(0), 12) == source.format(12)


def two_heads(self, x):
    hidden = self.a(x).tanh()
    return hidden.sin(), self.b(hidden)


def twice(net, model, x):
    first, _ = net(x)
    first.square().sum().backward(retain_graph=True)
    return first


def penalty(net, model, x):
    first, _ = net(x)
    (slope,) = torch.autograd.grad(first.square().sum(), model.a.weight, create_graph=True)
    return slope.square()


def first_head(net, model, x):
    return net(x)[0]


def other_head(net, model, x):
    return net(x)[1]


def in_turn(net, model, x):
    first, second = net(x)
    torch.autograd.grad(first.sum(), model.a.weight)
    del first
    return torch.autograd.grad(second.square().sum(), model.b.weight)


def batched(net, model, x):
    rows = net(x)[0].sum(0)
    return torch.autograd.grad(rows, model.a.weight, torch.eye(4, device=x.device), is_grads_batched=True)


@pytest.mark.parametrize("later", [first_head, twice, other_head, penalty, in_turn, batched])
def test_any_backward_may_follow_a_compiled_forward(compiling_devices, compiled, later):
    """One device gives the unused head no gradient, and so the comparison would also catch one of zeros."""
    calls = iter([first_head] * 2 * 3 + [later] * 2)  # each step calls the twin and then the net
    options = {"call": lambda *args: next(calls)(*args), "rows": (8,) * 4, "compile": True}
    assert_trains_like_one_device(model_of(two_heads), compiling_devices, **options)
    assert all_have_run(compiled)


def test_a_kept_loss_does_not_hold_the_activations_for_an_unused_output(compiling_devices, monkeypatch):
    calls, losses, run = [], [], CompiledCall.__call__
    monkeypatch.setattr(CompiledCall, "__call__", lambda own, *args: calls.append(weakref.ref(own)) or run(own, *args))
    home = compiling_devices[0]
    net = fxdp.parallelize(model_of(two_heads)(home), compiling_devices, compile=True, cuda_graphs=False)
    for _ in range(3):
        losses.append(net(torch.ones(6, 4, device=home))[0].sum())
        losses[-1].backward()
    gc.collect()
    assert calls and not any(call() for call in calls)


def test_outputs_that_share_no_work_may_each_have_a_backward(compiling_devices, compiled, request):
    def call(net, model, x):
        first, second = net(x)
        first.square().sum().backward()
        return second

    if not torch.cuda.is_available():
        request.getfixturevalue("simulated_graphs")
    build = lambda _: nn.Sequential(Layer(), Layer())  # noqa: E731
    towers = model_of(lambda self, x: (self.left(x).tanh(), self.right(x).tanh()), left=build, right=build)
    net = assert_trains_like_one_device(
        towers, compiling_devices, call=call, rows=(6,) * 5, compile=True, tolerance=1e-3
    )
    assert all_have_run(compiled) and fxdp.report(net).graph_replays


def test_a_penalty_in_every_step_is_not_compiled(compiling_devices, compiled):
    assert_trains_like_one_device(model_of(two_heads), compiling_devices, call=penalty, rows=(8,) * 4, compile=True)
    assert not compiled


def test_dropout_is_that_of_the_uncompiled_code_also_in_a_second_derivative(compiling_devices, compiled):
    model = model_of(lambda self, x: [F.dropout(self.a(x)).tanh()] * 2)(compiling_devices[0])
    assert_same(*runs_with_and_without_compile(model, compiling_devices, [first_head] * 3 + [penalty]))
    assert all_have_run(compiled)


def test_without_a_cpp_compiler_it_runs_uncompiled():
    from torch._inductor import config

    with (
        config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}),
        pytest.warns(fxdp.FxdpWarning, match="Inductor cannot compile .* here .*compiler"),
    ):
        assert_trains_like_one_device(model_of(layers), ["cpu"] * 2, rows=(6,) * 3, compile=True)


def test_a_failure_is_not_repeated_and_keeps_the_cuda_graphs(graph_devices, monkeypatch):
    def refuse(*args):
        attempts.append(args)
        raise RuntimeError("BF16 is not supported")

    attempts = []
    monkeypatch.setattr(_torch, "InductorCode", refuse)
    with pytest.warns(fxdp.FxdpWarning, match="BF16 is not supported.*compile=False"):
        net = assert_trains_like_one_device(model_of(layers), graph_devices, rows=(6, 6, 6, 8, 8, 8), compile=True)
    assert len(attempts) == 1
    assert fxdp.report(net).graph_replays > 0
