"""Whatever a script does with a lazy tensor gives what it gives with one device's result."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp.runtime.lazy.tensor import split_axis
from fxdp.virtual import traffic
from tests.support.costs import change_costs
from tests.support.parity import assert_same, gradients, saved_and_loaded

pytestmark = pytest.mark.usefixtures("all_lazy")

ROWS, STEPS, WIDTH = 7, 24, 40


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Tagged(torch.Tensor):
    pass


def assigned_to_data(h):
    other = torch.zeros(1, device=h.device)
    other.data = h
    return other * 2


def assigned_to_a_slice(h):
    other = torch.zeros(ROWS, STEPS + 1, WIDTH, device=h.device)
    other[:, 1:] = h
    return other.square().mean()


def with_other_data(h):
    h.data = torch.ones_like(h)
    return h.sum()


def written_behind_a_view(h):
    view = h[:, 1:]
    h.mul_(3)
    return view.sum()


def labels_for(h):
    return torch.arange(ROWS * STEPS, device=h.device).remainder(WIDTH).view(ROWS, STEPS)


def ctc(h):
    """The rows play the steps in time."""
    return nn.CTCLoss()(h, labels_for(h)[:2].T % 9 + 1, torch.full([STEPS], ROWS), torch.full([STEPS], 2))


def dice(h):
    p, truth = h.softmax(2), (labels_for(h) % 2).float()[..., None]
    return 1 - (2 * (p * truth).sum((0, 1)) / (p.square().sum((0, 1)) + truth.sum())).mean()


# These leave the shards where they are.
SPREAD = {
    "nothing": lambda h: None,
    "its shape": lambda h: (h.shape, h.stride(), h.dtype, h.device, h.is_contiguous(), len(h), h.numel()),
    "new tensors": lambda h: (h.new_ones(2), torch.zeros_like(h[:, 0, :2])),
    "a sum": lambda h: h.sum(),
    "a mean and a variance": lambda h: h.mean() + h.var(),
    "a loss": lambda h: F.cross_entropy(h.transpose(1, 2), labels_for(h)),
    "a loss module": lambda h: nn.CrossEntropyLoss(ignore_index=3)(h.view(-1, WIDTH), labels_for(h).view(-1)),
    "a shifted loss": lambda h: F.cross_entropy(
        h[:, :-1].contiguous().view(-1, WIDTH).double(), labels_for(h)[:, 1:].reshape(-1)
    ),
    "log_softmax and gather": lambda h: h.log_softmax(-1).gather(2, labels_for(h)[..., None]).sum((1, 2)),
    "Dice": dice,
    "arithmetic": lambda h: ((1 - h) * h / 3 + h**2).abs().mean(),
    "two uses": lambda h: h.square().mean() + h.sigmoid().mean(),
    "one position": lambda h: h[:, 0, :8].tanh().sum(1),
    "chunks": lambda h: sum(part.exp().mean() * n for n, part in enumerate(h.chunk(2, dim=2))),
    "the best class": lambda h: (h.argmax(-1) == labels_for(h)).sum(),
    "a detached copy": lambda h: (h.detach() * h).sum(),
}
GATHERED = {
    "a write": lambda h: h.mul_(3).sum(),
    "a write through a view": lambda h: h[1:].zero_().sum(),
    "a write through a view of each row": lambda h: h[:, 1:].zero_().sum(),
    "a write behind a view": written_behind_a_view,
    "a write through .data": lambda h: h.data.add_(1).sum(),
    "a write through detach": lambda h: h.detach().clamp_(min=0).sum(),
    "an assignment": lambda h: h.__setitem__((slice(None), 0), 5.0),
    "an assignment of a tensor": lambda h: h.__setitem__((slice(None), 0), h[:, 1] * 2),
    "an assignment to another": assigned_to_a_slice,
    "an in-place activation": lambda h: F.relu(h, inplace=True).sum(),
    "out=": lambda h: torch.mul(torch.ones(h.shape, device=h.device), 2, out=h.detach()).sum(),
    "a change of shape": lambda h: h.detach().transpose_(1, 2).sum(2),
    "other data": with_other_data,
    "as another's data": assigned_to_data,
    "a hook": lambda h: h.register_hook(lambda grad: grad.flip(0)) and None,
    "a custom function": lambda h: Doubled.apply(h).sum(),
    "a checkpoint": lambda h: checkpoint(lambda x: (x[:, 1:] * 2).sin().sum(), h, use_reentrant=False) + h[0].sum(),
    "a reentrant checkpoint": lambda h: checkpoint(lambda x: x.sin().sum(), h, use_reentrant=True),
    "mixing rows": lambda h: h.softmax(0).flip(0).cumsum(0)[:, 0],
    "one row": lambda h: h[2].sum(0),
    "each row": lambda h: [row.sum() for row in h],
    "one number": lambda h: f"{h[0, 0, 0]:.2f}",
    "a mask": lambda h: h[labels_for(h) > 4].mean(),
    "a dropout": lambda h: F.dropout(h).sum(),
    "another type of bytes": lambda h: h.detach().view(torch.uint8).shape,
    "tolist": lambda h: torch.tensor(h.tolist()),
    "the CPU": lambda h: h.cpu() * 1,
    "deepcopy": lambda h: copy.deepcopy(h.detach()),
    "copy": lambda h: copy.copy(h.detach()).sum(),
    "torch.save": lambda h: saved_and_loaded({"h": h}, weights_only=True, map_location="cpu"),
    "a parameter": lambda h: (weight := nn.Parameter(h), type(weight), type(copy.deepcopy(weight))),
    "CTC with lengths on the CPU": ctc,
    "CTC after a read": lambda h: h.tolist() and ctc(h),
    "a subclass": lambda h: h.as_subclass(Tagged).sum(),
    "beside a subclass": lambda h: F.mse_loss(h, torch.ones_like(h).as_subclass(Tagged)) + h.new_ones(()),
    "its text": lambda h: repr(h.detach()[:, 0, :2].round()).replace("-0", " 0").split("(")[0],
    "vmap": lambda h: torch.vmap(torch.trace)(h),
}
ON_THE_CPU = {
    "numpy": lambda h: torch.from_numpy(h.detach().numpy()),
    "numpy, by the class": lambda h: torch.from_numpy(torch.Tensor.numpy(h.detach())),
    "asarray": lambda h: torch.from_numpy(np.asarray(h.detach())),
    "a write through NumPy": lambda h: h.detach().numpy().fill(2),
    "DLPack": lambda h: torch.from_dlpack(h.detach()),
    "DLPack to NumPy": lambda h: torch.from_numpy(np.from_dlpack(h.detach()).copy()),
    "pickle": lambda h: pickle.loads(pickle.dumps(h)),
    "apply_": lambda h: h.detach().apply_(abs).sum(),
    "shared memory": lambda h: h.detach().share_memory_().is_shared(),
    "autocast": lambda h: torch.autocast("cpu", torch.bfloat16)(lambda: (h @ h.mT).dtype)(),
    "torch.compile": lambda h: torch.compile(lambda x: x.sin().sum(), backend="aot_eager", fullgraph=True)(h),
    "a sparse operand": lambda h: (h + torch.ones(h.shape).to_sparse()).sum(),
    "torch.cond": lambda h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)).sum(),
    "no repetition": lambda h: h.repeat(0, 1, 1),
    "as a table": lambda h: F.embedding(torch.tensor([1, 2]), h[:, 0].contiguous()).sum(),
}
AFTER_THE_LOSS = {
    "a second loss": lambda h, loss: h.square().sum().backward(retain_graph=True),
    "autograd.grad": lambda h, loss: torch.autograd.grad(loss, h, retain_graph=True)[0].cpu().clone(),
    "retain_grad": lambda h, loss: (h.retain_grad(), loss.backward(retain_graph=True), h.grad[1].clone()),
    "a second derivative": lambda h, loss: (
        torch.autograd.grad(loss, h, create_graph=True)[0].square().sum().backward(retain_graph=True)
    ),
}


def two_nets(devices, before=None, after=None):
    """Train two nets in a row, and compare with one device. Returns the bytes moved, in units of the middle tensor."""
    found = []
    for wrap in (lambda model: model, lambda model: fxdp.parallelize(model, devices)):
        torch.manual_seed(0)
        models = nn.ModuleList([nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)]).to(devices[0])
        first, second = map(wrap, models)
        x = torch.randn(ROWS, STEPS, 1).to(devices[0])
        traffic.clear()
        h = first(x)
        assert split_axis(h) == (0 if found else None)
        seen = [before and before(h)]
        loss = second(h).square().mean()
        if isinstance(seen[0], torch.Tensor) and seen[0].grad_fn and seen[0].device == loss.device:
            loss = loss + seen[0].sum().as_subclass(torch.Tensor)
        seen.append(after and after(h, loss))
        loss.backward()
        moved = sum(traffic.values()) / h.nbytes
        found.append([loss, gradients(models), h, *seen])
    assert_same(*reversed(found))
    return moved


@pytest.mark.parametrize("use", SPREAD)
def test_a_use_that_treats_each_sample_alone_moves_little(devices, use):
    assert two_nets(devices, SPREAD[use]) < 0.3  # a gather and the gradient's way back would be 1.1


@pytest.mark.parametrize("use", GATHERED)
def test_any_other_use_gathers_once(devices, use):
    assert two_nets(devices, GATHERED[use]) < 2.6  # a gather, a scatter, and their gradients


@pytest.mark.parametrize("use", AFTER_THE_LOSS)
def test_gradients_pass_through_it(devices, use):
    two_nets(devices, after=AFTER_THE_LOSS[use])


@pytest.mark.parametrize("use", ON_THE_CPU)
def test_uses_that_need_the_cpu(use):
    two_nets(["cpu"] * 3, ON_THE_CPU[use])


@torch.library.custom_op("fxdp_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mT


ADJACENCY = torch.ones(ROWS, ROWS).tril().to_sparse()
# The kernels of the first ones call a matrix product, which autocast must see. It must not see that of cdist.
UNDER_AUTOCAST = {
    "sparse.mm": lambda h: torch.sparse.mm(ADJACENCY, h.flatten(1)),
    "sparse.mm in half precision": lambda h: torch.sparse.mm(ADJACENCY, h.flatten(1).bfloat16()),
    "sparse.mm after a read": lambda h: h.tolist() and torch.sparse.mm(ADJACENCY, h.flatten(1).bfloat16()),
    "sparse.addmm": lambda h: torch.sparse.addmm(h[:, 0].bfloat16(), ADJACENCY, h[:, 1]),
    "affine_grid": lambda h: F.affine_grid(h[:, :2, :3], (ROWS, 1, 2, 2), align_corners=True),
    "a custom operator": gram,
    "cdist": lambda h: torch.cdist(h.flatten(0, 1), torch.ones(30, WIDTH)),
}


@pytest.mark.parametrize("use", UNDER_AUTOCAST)
def test_autocast_reaches_the_operators_that_a_kernel_calls(use):
    model, x = nn.Linear(1, WIDTH), torch.randn(ROWS, STEPS, 1)
    results = []
    for h in (fxdp.parallelize(model, ["cpu"] * 3)(x), model(x)):
        assert split_axis(h) == (None if results else 0)
        with torch.autocast("cpu", torch.bfloat16):
            results.append(UNDER_AUTOCAST[use](h))
    assert_same(*results, tolerance=1e-2)


def test_views_and_arithmetic_stay_in_shards_under_autocast():
    h = fxdp.parallelize(nn.Linear(1, WIDTH), ["cpu"] * 3)(torch.randn(ROWS, STEPS, 1))
    with torch.autocast("cpu", torch.bfloat16):
        result = (h[:, 1:].float() * 2 + h[:, :-1]).transpose(1, 2)
    assert (split_axis(h), split_axis(result)) == (0, 0)


def test_batched_gradients_pass_through_it():
    def jacobian(h, loss):
        rows, eye = h.square().sum((1, 2)), torch.eye(ROWS)
        by_vmap = torch.vmap(lambda v: torch.autograd.grad(rows, h, v, retain_graph=True)[0])(eye)
        return by_vmap, torch.autograd.grad(rows, h, eye, retain_graph=True, is_grads_batched=True)[0]

    two_nets(["cpu"] * 3, after=jacobian)


def test_one_hot_checks_its_classes():
    classes = fxdp.parallelize(nn.Linear(1, WIDTH), ["cpu"] * 3)(torch.randn(ROWS, STEPS, 1)).argmax(-1)
    assert split_axis(classes) == 0
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        F.one_hot(classes, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("uses", [SPREAD, GATHERED], ids=["spread", "gathered"])
def test_each_use_on_gpus(graph_devices, monkeypatch, uses):
    if graph_devices[0].type != "cuda":
        pytest.skip("needs a GPU")
    change_costs(monkeypatch.setattr, lazy_function_bytes=0)
    for use in uses.values():
        two_nets(graph_devices, use)
    for use in AFTER_THE_LOSS.values():
        two_nets(graph_devices, after=use)
