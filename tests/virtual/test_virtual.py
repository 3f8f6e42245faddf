"""Virtual devices compute what the CPU does, and refuse what CUDA refuses."""

import copy
import gc
import io
import os
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxdp import FxdpError
from fxdp.virtual import DeviceMismatchError, on_device, products, traffic, virtual_devices
from tests.support import ROOT

D0, D1 = "vdev:0", "vdev:1"

pytestmark = pytest.mark.usefixtures("devices")


@pytest.fixture
def devices():
    if torch.cuda.is_available():
        pytest.skip("virtual devices cannot share a process with a real GPU")
    torch.manual_seed(0)
    with virtual_devices(3) as found:
        yield found


def stock_data_parallel(model, ids):
    return nn.DataParallel(model.to(torch.device("vdev", ids[0] if ids else 0)), ids)


def close(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerance)


def test_plain_tensors_report_their_device(devices):
    x = torch.arange(4.0).to(devices[2])
    assert type(x) is torch.Tensor and x.device == devices[2] and "vdev:2" in repr(x)
    for made in (
        torch.zeros(2, device=x.device),
        torch.tensor([1], device=x.device),
        torch.arange(3, device=x.device),
        torch.randn_like(x),
        x.new_ones(2),
        x[1:],
        torch.ones(2).type_as(x),
        x.to(2),
        torch.eye(2, device=x.device),
        x.bool(),
    ):
        assert made.device == x.device
    assert x.tolist() == [0, 1, 2, 3] and x.sum().item() == 6
    assert x.to("cpu", non_blocking=True).is_cpu
    with pytest.raises(TypeError):
        x.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("vdev:3")


@pytest.mark.parametrize("other", [D1, "cpu"])
@pytest.mark.parametrize(
    "op",
    [
        torch.add,
        torch.mm,
        torch.Tensor.mul_,
        nn.functional.linear,
        nn.functional.mse_loss,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.stack([a, b]),
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: nn.functional.conv1d(a[None], b[..., None]),
        lambda a, b: nn.functional.embedding(a.long(), b),
        lambda a, b: b[a.long()],
        lambda a, b: torch._foreach_add([a], [b]),
        lambda a, b: b + a.sum(),
    ],
)
def test_mixing_raises(op, other):
    with pytest.raises(DeviceMismatchError):
        op(torch.ones(2, 2, device=D0), torch.ones(2, 2, device=other))


def test_what_cuda_allows():
    x = torch.arange(4.0, device=D1)
    assert (torch.tensor(2.0) * x).tolist() == [0, 2, 4, 6]
    assert x[torch.tensor([3])].item() == 3
    x[torch.tensor([0])] = 7
    assert torch.empty(4, device=D0).copy_(x).tolist() == [7, 1, 2, 3]


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x % 2,
        lambda x: 2**x,
        lambda x: 1 - x,
        lambda x: x // 2,
        lambda x: x.long() & 1,
        lambda x: x.long() * 0.5,
        lambda x: x.half() * 2.5,
        lambda x: torch.where(x > 2, x, 0.5),
        lambda x: x[x > 2],
        lambda x: x.unique(),
        lambda x: x.sort(descending=True).values,
        lambda x: x.masked_fill(x > 2, -1),
        lambda x: torch.fft.rfft(x).conj() * 2,
        lambda x: torch.linalg.inv(x[:, :2]),
        lambda x: x.view(torch.int32),
        lambda x: x.fmod(2),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: x.t().contiguous().resize_(2),
        lambda x: x.copysign(-1),
        lambda x: torch.xlogy(2, x + 1),
        lambda x: x.repeat_interleave(2),
    ],
)
def test_operators_equal_cpu(op):
    x = torch.arange(6.0).view(2, 3)
    close(op(x.to(D1)).cpu(), op(x), rtol=0, atol=0)


def test_aliasing_and_memory():
    x = torch.zeros(2, 2)
    y = x.to(D0)
    z = y.to(D1)
    y[0].add_(1)
    assert (x.sum().item(), y.sum().item(), z.sum().item()) == (0, 2, 0)
    memory = weakref.ref(z.untyped_storage().host)
    del z
    gc.collect()
    assert memory() is None


def test_backward_across_devices_and_faults_in_it():
    x = torch.ones(2, device=D0, requires_grad=True)
    loss = (x.to(D1) ** 3).sum().cpu() + (x.to("vdev:2") * 2).sum().cpu()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    grad.sum().backward()
    assert (grad.tolist(), x.grad.tolist(), x.grad.device) == ([5, 5], [6, 6], x.device)

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t.clone())
        backward = staticmethod(lambda ctx, g: g * x)

    with pytest.raises(DeviceMismatchError):
        Faulty.apply(x.to(D1)).sum().backward()


def test_module_to_deepcopy_save_load_checkpoint():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    weight = model[1].weight = model[0].weight
    model.to(D0).to(D1)
    assert model[0].weight is model[1].weight is weight and str(weight.device) == D1
    torch.save(model.state_dict(), file := io.BytesIO())
    for state in (copy.deepcopy(model).state_dict(), torch.load(io.BytesIO(file.getvalue()))):
        torch.testing.assert_close(state, model.state_dict())
    for reentrant in (False, True):
        x = torch.randn(4, 2, device=D1, requires_grad=True)
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert model.cpu()[0].weight is weight and weight.is_cpu and weight.grad.is_cpu


def test_backward_in_several_threads():
    grads = {}

    def work(index):
        x = torch.ones(2, device=f"vdev:{index}", requires_grad=True)
        for _ in range(20):
            (x * index).sum().backward()
        grads[x.grad.device.index] = x.grad[0].item()

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert grads == {0: 0, 1: 20, 2: 40}


def test_symbolic_trace():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).to(D1), torch.ones(1, 2, device=D1)
    close(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("flags", [{"foreach": False}, {"foreach": True}, {"fused": True}, {}])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_optimizers_equal_cpu_bit_for_bit(optimizer, flags):
    def train(device):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(device)
        step = optimizer(model.parameters(), lr=0.1, weight_decay=0.1, **flags)
        for _ in range(3):
            step.zero_grad()
            model(torch.randn(4, 3).to(device)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            step.step()
        return model.state_dict()

    close(train(D1), train("cpu"), rtol=0, atol=0)


def build(name):
    """A tiny real model and a batch for it."""
    if name == "resnet18":
        return pytest.importorskip("torchvision").models.resnet18(), torch.randn(4, 3, 32, 32)
    if name in ("LSTM", "GRU"):
        return getattr(nn, name)(8, 8, 2, batch_first=True, bidirectional=True), torch.randn(4, 5, 8)
    if name == "encoder":
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.TransformerEncoder(layer, 2), torch.randn(4, 5, 8)
    hf = pytest.importorskip("transformers")
    if name == "gpt2":
        config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, use_cache=False)
        return hf.GPT2LMHeadModel(config), torch.randint(50, (4, 6))
    config = hf.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    return hf.BertForMaskedLM(config), torch.randint(50, (4, 6))


def step(model, x):
    torch.manual_seed(1)
    out = model(x)
    out = out if isinstance(out, torch.Tensor) else out[0]
    out.sin().mean().backward()
    return out, [p.grad for p in model.parameters()], list(model.buffers())


MODELS = ["resnet18", "LSTM", "GRU", "encoder", "gpt2", "bert"]


@pytest.mark.parametrize("name", MODELS)
def test_real_models_in_train_mode_equal_cpu(name):
    model, x = build(name)
    close(step(copy.deepcopy(model).to(D1), x.to(D1)), step(model, x))


@pytest.mark.parametrize("name", ["resnet18", "encoder", "gpt2", "bert"])
def test_stock_data_parallel_equals_cpu(name):
    model, x = build(name)
    model.eval()
    close(step(stock_data_parallel(copy.deepcopy(model), [0, 1]), x), step(model, x))


@pytest.mark.parametrize("ids", [[0, 1], [2, 0, 1], None])
def test_stock_data_parallel_really_spreads(ids):
    model, x, seen = nn.Linear(2, 2), torch.randn(5, 2, requires_grad=True), []
    model.register_forward_hook(lambda m, a, out: seen.append(m.weight.device.index))
    out = stock_data_parallel(model, ids)(x)
    out.sum().backward()
    assert sorted(seen) == sorted(ids or range(3)) and out.device.index == (ids or [0])[0]
    close(x.grad, model.weight.sum(0).expand(5, 2))


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.fc, self.body = nn.Linear(2, 2), body

    def forward(self, x):
        return self.body(self, x)


def test_stock_fails_on_a_bound_forward_as_on_cuda():
    model = Net(None)
    model.forward = types.MethodType(lambda self, x: self.fc(x), model)
    stock_data_parallel(model, [0])(torch.ones(4, 2))
    with pytest.raises(DeviceMismatchError, match="replica 1 on device 1"):
        stock_data_parallel(model, [0, 1])(torch.ones(4, 2))


def test_stock_fails_on_tensors_in_a_list_as_on_cuda():
    model = Net(lambda self, x: self.fc(x) @ self.matrices[0])
    model.matrices = [torch.eye(2, device=D0)]
    stock_data_parallel(model, [0])(torch.ones(4, 2))
    with pytest.raises(DeviceMismatchError, match="replica 1 on device 1"):
        stock_data_parallel(model, [0, 1])(torch.ones(4, 2))


def test_hard_coded_cuda():
    with virtual_devices(2, redirect_cuda=True) as (d0, d1):
        assert nn.Linear(2, 2).cuda().weight.device == d0
        assert torch.ones(1).cuda(1, True).device == torch.ones(1).cuda(device="cuda:1").device == d1
        assert nn.Linear(2, 2).to("cuda:1").weight.device == d1 == torch.device("cuda", 1)
        with on_device(1):
            assert torch.ones(1).to("cuda").device == torch.tensor(1, device="cuda").device == d1
        follows = Net(lambda self, x: self.fc(x) + torch.ones(2).cuda())
        nn.DataParallel(follows).cuda()(torch.ones(4, 2).cuda()).sum().backward()
        pinned = Net(lambda self, x: self.fc(x) + torch.ones(2).to("cuda:0"))
        with pytest.raises(DeviceMismatchError, match="replica 1 on device 1"):
            nn.DataParallel(pinned).cuda()(torch.ones(4, 2))


@pytest.mark.parametrize(
    "place",
    [
        lambda t: t.cuda(),
        lambda t: t.to("cuda"),
        lambda t: t.to(torch.device("cuda")),
        lambda t: t.to(device="cuda"),
        lambda t: torch.ones(2, device="cuda"),
    ],
)
def test_a_bare_cuda_is_traced_in_one_graph_and_follows_the_current_device(place):
    torch.compiler.reset()  # the cases share one code object, and so its recompile limit
    compiled = torch.compile(lambda x: x + place(torch.ones(2)), backend="eager", fullgraph=True)
    with virtual_devices(2, redirect_cuda=True) as found:
        for device in found:
            with on_device(device):
                out = compiled(torch.ones(2, device=device))
            assert (out.device, out.tolist()) == (device, [2, 2])


def test_a_numbered_cuda_is_traced_in_one_graph():
    def function(x):
        return x.cuda(1) + x.to("cuda:1") + torch.ones(2, device=torch.device("cuda", 1))

    with virtual_devices(2, redirect_cuda=True) as (d0, d1):
        out = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2, device=d0))
        assert (out.device, out.tolist()) == (d1, [3, 3])


def test_kernels_are_not_traced_at_a_graph_break():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def function(x):
        return x + 1 if x.sum() > 0 else x

    assert torch.compile(function, backend=backend)(torch.ones(2, device=D1)).tolist() == [2, 2]
    assert len(graphs) == 2


def test_counters():
    x = torch.ones(2, 3, device=D0)
    products.clear()
    traffic.clear()
    moved = x.to(D1)
    moved @ moved.t()
    nn.functional.conv1d(x[None], x[None, :, :2])
    x.copy_(moved).cpu().to(D1)
    torch.zeros_like(x, device=D1)
    assert products == {0: 2 * 4, 1: 4 * 3}
    assert traffic == {0: x.nbytes, 1: x.nbytes}


@pytest.mark.parametrize("count", [0, -1, 128, 2.0, "2", None, True])
def test_a_bad_count_is_refused(count):
    with pytest.raises(FxdpError, match="from 1 to 127") as caught, virtual_devices(count):
        pass
    assert isinstance(caught.value, ValueError)


def test_errors_are_fxdp_errors_of_the_type_cuda_raises():
    assert issubclass(DeviceMismatchError, FxdpError) and issubclass(DeviceMismatchError, RuntimeError)
    with pytest.raises(FxdpError, match=r"virtual_devices\(4\)"):
        torch.ones(1, device="vdev:3")
    with pytest.raises(FxdpError, match="dense tensors only"):
        torch.ones(2, device=D0).to_sparse()


def test_a_nested_context_restores_the_outer_one():
    with on_device(2):
        with pytest.raises(KeyError), virtual_devices(1):
            assert torch.accelerator.device_count() == 1
            raise KeyError
        assert (torch.accelerator.device_count(), torch.accelerator.current_device_index()) == (3, 2)


def run_in_fresh_process(script):
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


UNTOUCHED_UNTIL_USED = """
import pytest, torch

def patchable():
    owners = torch._C, torch.Tensor, torch.UntypedStorage, torch.accelerator, torch.autograd, torch.cuda.nccl
    return [dict(vars(owner)) for owner in owners]

before = patchable()
import fxdp.virtual
assert patchable() == before and not hasattr(torch, "vdev")

torch.accelerator.is_available = lambda: True
with pytest.raises(fxdp.FxdpError, match="CUDA_VISIBLE_DEVICES"), fxdp.virtual_devices():
    pass
assert not hasattr(torch, "vdev")
"""

CPU_WORK_AFTERWARDS = """
import copy, torch, fxdp
from torch.utils.checkpoint import checkpoint

def train(wrap=lambda model: model):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4):
        wrap(model)(batch).sum().backward()
        optimizer.step()
    return copy.deepcopy(model).state_dict()

expected, synchronize = train(), torch.accelerator.synchronize
with fxdp.virtual_devices(2, redirect_cuda=True):
    torch.ones(2, requires_grad=True).cuda(1).sum().backward()
assert not torch.accelerator.is_available() and torch.accelerator.synchronize is synchronize
for wrap in (
    lambda model: model,
    torch.nn.DataParallel,
    lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
):
    torch.testing.assert_close(train(wrap), expected)
"""


def test_importing_changes_nothing_and_a_real_accelerator_is_not_displaced():
    run_in_fresh_process(UNTOUCHED_UNTIL_USED)


def test_cpu_work_goes_on_after_the_context():
    run_in_fresh_process(CPU_WORK_AFTERWARDS)


def test_an_error_in_a_backward_hook_is_raised():
    """In a process of its own, as the failure is an abort."""
    script = """
import pytest, torch, fxdp

def fail(*_):
    raise ValueError("mine")

with fxdp.virtual_devices(2) as devices:
    x = torch.ones(2, device=devices[1], requires_grad=True)
    for attach in (lambda y: y.register_hook(fail), lambda y: y.grad_fn.register_hook(fail)) * 2:
        attach(y := x * 2)
        with pytest.raises(ValueError, match="mine"):
            y.sum().backward()
    print(torch.autograd.grad((x * 3).sum(), x)[0].tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[3.0, 3.0]\n"), done.stderr
