"""A script's own loss needs as much memory on each device as it needs for one shard, and moves next to nothing."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp.runtime.lazy import autograd
from fxdp.runtime.lazy.tensor import split_axis
from fxdp.virtual import traffic
from tests.support.costs import use_gpu_costs
from tests.support.memory import MemoryInUse
from tests.support.parity import assert_same, gradients

STEPS, CLASSES = 48, 128
ROW_BYTES = STEPS * CLASSES * 4


@pytest.fixture(autouse=True)
def large_rows(monkeypatch):
    """The cost model of GPUs, to which one row of logits is large."""
    sizes = dict.fromkeys(("plain_bytes", "lazy_function_bytes", "compared_bytes"), ROW_BYTES // 2)
    use_gpu_costs(monkeypatch.setattr, **sizes)


def dice_of_classes(net, x, labels, dense):
    logits = net(x).transpose(1, 2)
    scores, truth = logits.softmax(1), F.one_hot(labels, CLASSES).permute(0, 2, 1).float()
    return F.cross_entropy(logits, labels) - ((scores * truth).sum((0, 2)) / (scores + truth).sum((0, 2))).mean()


def dice_of_masks(net, x, labels, dense):
    scores, truth = net(x).sigmoid().view(len(x), -1), dense.view(len(x), -1)
    return F.binary_cross_entropy(scores, truth) - ((scores * truth).sum(1) / (scores + truth).sum(1)).mean()


def log_likelihood(logits, labels):
    return logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None]).sum((1, 2))


def preference(cut):
    def loss(net, x, labels, dense):
        chosen, rejected = map(log_likelihood, cut(net(x)), cut(labels))
        return F.softplus(0.1 * (rejected - chosen)).mean()

    return loss


def two_forwards(net, x, labels, dense):
    return F.softplus(log_likelihood(net(x), labels) - log_likelihood(net(-x), labels)).mean()


def row_by_row(net, x, labels, dense):
    return sum(row.log_softmax(-1).gather(1, own[:, None]).mean() for row, own in zip(net(x), labels, strict=True))


LOSSES = {
    "Dice of one-hot classes": dice_of_classes,
    "Dice of dense masks": dice_of_masks,
    "two forwards": two_forwards,
    "halves": preference(lambda both: (both[: len(both) // 2], both[len(both) // 2 :])),
    "chunks": preference(lambda both: both.chunk(2)),
    "row by row": row_by_row,
}


def model_and_batch(rows, device):
    torch.manual_seed(0)
    batch = torch.randn(rows, STEPS, 1), torch.randint(CLASSES, (rows, STEPS)), torch.rand(rows, STEPS, CLASSES)
    return nn.Linear(1, CLASSES).to(device), [tensor.to(device) for tensor in batch]


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stays_on_the_shards(devices, monkeypatch, name):
    found, peaks = [], []
    for rows, is_parallel in ((2, False), (6, False), (6, True)):
        model, batch = model_and_batch(rows, devices[0])
        net = fxdp.parallelize(model, devices) if is_parallel else model
        traffic.clear()
        with monkeypatch.context() as patch:
            memory = MemoryInUse(patch.setattr)
            (loss := LOSSES[name](net, *batch)).backward()
        found.append((loss, gradients(model)))
        peaks.append(memory.peak)
    assert_same(found[2], found[1])
    assert all(0 < peaks[2][index] < 1.5 * peaks[0][0] for index in range(3))
    dense_rows = 4 * (LOSSES[name] is dice_of_masks)  # which are sent once
    assert traffic.total() < (dense_rows + 1) * ROW_BYTES


def test_edits_of_a_dense_target_reach_its_copies(devices):
    found = []
    for wrap in (lambda model: model, lambda model: fxdp.parallelize(model, devices)):
        model, (x, _, dense) = model_and_batch(6, devices[0])
        net, losses = wrap(model), []
        for _ in range(2):
            logits = net(x)
            losses.append(F.mse_loss(logits, dense))
            dense.data[-1].neg_()  # between two functions
            losses.append(F.mse_loss(logits, dense) + (logits * dense).mean())
            dense.data[-2].neg_()  # before backward
            sum(losses[-2:]).backward()
            dense.data[-2].neg_()  # and back to the contents that were last sent
        found.append((losses, gradients(model)))
    assert_same(*found)


def test_the_copies_of_a_dense_target_go_with_it(devices, monkeypatch):
    model, (x, _, dense) = model_and_batch(6, devices[0])
    logits = fxdp.parallelize(model, devices)(x).detach()
    memory = MemoryInUse(monkeypatch.setattr)
    assert split_axis(logits * dense) == 0
    before = memory.now[1]
    del dense
    assert before - memory.now[1] == 2 * ROW_BYTES


def test_a_result_that_is_an_alias_of_its_argument_stays_one(devices):
    model, (x, _, dense) = model_and_batch(6, devices[0])
    for alias in (lambda *both: torch.broadcast_tensors(*both)[1], lambda *both: torch.atleast_3d(*both)[1]):
        result = alias(fxdp.parallelize(model, devices)(x), dense)
        assert_same(result, dense.mul_(2))


def test_dropout_that_drops_nothing_returns_its_argument(devices):
    model, (x, *_) = model_and_batch(6, devices[0])
    logits = fxdp.parallelize(model, devices)(x)
    assert F.dropout(logits, training=False) is logits and torch.dropout(logits, 0.0, True) is logits
    assert split_axis(logits) == 0


def test_only_a_one_hot_tensor_that_matches_a_lazy_one_is_lazy(devices):
    model, (x, labels, _) = model_and_batch(7, devices[0])
    logits, expected = fxdp.parallelize(model, devices)(x), F.one_hot(labels.cpu(), CLASSES)
    for shape in ((7, STEPS), (7, 1, STEPS), (7 * STEPS,)):
        assert split_axis(actual := F.one_hot(labels.view(shape), CLASSES)) == 0
        assert actual.is_contiguous() and torch.equal(actual.cpu(), expected.view(*shape, CLASSES))
    with pytest.raises(RuntimeError, match="out of bounds"):
        F.one_hot(labels + CLASSES, CLASSES)
    others = [F.one_hot(labels), F.one_hot(labels[:6], CLASSES), F.one_hot(labels.view(STEPS, 7), CLASSES)]
    del logits
    assert {type(other) for other in (*others, F.one_hot(labels, CLASSES))} == {torch.Tensor}


def test_a_one_hot_tensor_is_plain_in_backward(devices):
    model, (x, labels, dense) = model_and_batch(6, devices[0])
    logits, found = fxdp.parallelize(model, devices)(x), []
    dense.requires_grad_().register_hook(lambda grad: found.append(grad - F.one_hot(labels, CLASSES)))
    dense.sum().backward()
    assert split_axis(logits) == 0 and type(found[0]) is torch.Tensor


def test_a_one_hot_tensor_is_plain_in_torchscript(devices):
    """On GPUs, its fused kernels would take the address."""
    model, (x, labels, _) = model_and_batch(6, devices[0])
    graph = "graph(%x : Tensor, %n : int):\n  %y : Tensor = aten::one_hot(%x, %n)\n  return (%y)"
    script = torch._C._create_function_from_graph("one_hot", torch._C.parse_ir(graph))
    logits = fxdp.parallelize(model, devices)(x)
    assert split_axis(logits) == 0 and type(script(labels, CLASSES)) is torch.Tensor


def test_an_empty_operand_gives_an_empty_result(devices):
    model, (x, _, dense) = model_and_batch(6, devices[0])
    net, empty = fxdp.parallelize(model, devices), dense.new_ones(0)
    assert_same(net(x)[..., None] * empty, model(x)[..., None] * empty)


def test_the_node_that_makes_a_lazy_gradient_belongs_to_the_first_device(devices, monkeypatch):
    """On GPUs, autograd would otherwise take the gradient's address, to hand it to another stream."""
    model, (x, *_) = model_and_batch(6, devices[0])
    outputs, apply = [], autograd._LazyScatter.apply
    monkeypatch.setattr(autograd._LazyScatter, "apply", lambda *args: outputs.append(apply(*args)) or outputs[-1])
    fxdp.parallelize(model, devices)(x)[4:].sum()
    assert [(output.device, output.requires_grad) for output in outputs[0]] == [(devices[0], True), (devices[2], True)]


def random_view(tensor, choose):
    dim = choose([0, 0, 0, 1, -1]) % tensor.dim()
    size = tensor.shape[dim]
    start = choose(range(size))
    views = [
        lambda: tensor[(slice(None),) * dim + (slice(start, choose([None, size // 2 + start + 1]), choose([1, 2])),)],
        lambda: tensor.select(dim, start - choose([0, size])) if tensor.dim() > 1 else tensor,
        lambda: choose(tensor.chunk(choose([2, 3]), dim)),
        lambda: torch.cat([2 * part for part in tensor.split(start + 1, dim)], dim),
        lambda: torch.stack([2 * part for part in tensor.unbind()]) if len(tensor) < 8 else tensor,
        lambda: tensor.transpose(0, dim),
        lambda: tensor.flatten(0, dim),
        lambda: tensor * tensor.detach(),
    ]
    return choose(views)()


def compare_random_views(devices, rows):
    """Compare views and their gradients with one device's. Returns how many have stayed in shards."""
    model, (x, *_) = model_and_batch(rows, devices[0])
    net, lazy = fxdp.parallelize(model, devices), 0
    for seed in range(12):
        found = []
        for subject in (model, net):
            choose, result = random.Random(seed).choice, subject(x)
            for _ in range(3):
                result = random_view(result, choose)
            lazy += split_axis(result) is not None
            square = result * result
            found.append((result, square, torch.autograd.grad(square, model.weight, torch.ones_like(square))))
        assert_same(*found, tolerance=1e-4)
    return lazy


@pytest.mark.parametrize("rows", [3, 7])
def test_random_views_of_some_rows(devices, rows):
    assert compare_random_views(devices, rows) > 3


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_on_gpus(graph_devices, name):
    if graph_devices[0].type != "cuda":
        pytest.skip("needs a GPU")
    model, batch = model_and_batch(6, graph_devices[0])
    net = fxdp.parallelize(model, graph_devices)
    for _ in range(3):
        batch[2].data.sqrt_()
        losses = [LOSSES[name](subject, *batch) for subject in (net, model)]
        assert_same(*((loss, torch.autograd.grad(loss, model.weight)) for loss in losses), tolerance=1e-4)


def test_views_and_edits_on_gpus(graph_devices):
    if graph_devices[0].type != "cuda":
        pytest.skip("needs a GPU")
    test_edits_of_a_dense_target_reach_its_copies(graph_devices)
    for rows in (2, 7):
        compare_random_views(graph_devices, rows)
