"""PyTorch-Encoding's pair gives the loss of the whole batch on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, layers, model_of


def loss_of(forward):
    return type("Loss", (nn.Module,), {"forward": forward})()


def both(main, auxiliary, target):
    return F.cross_entropy(main, target) + 0.4 * F.cross_entropy(auxiliary, target)


def pair(self, x):
    return layers(self, x), self.a(x)


def named(self, x):
    return {"auxiliary": self.a(x), "main": layers(self, x)}


STAR = loss_of(lambda self, *inputs: both(*inputs))
SPREAD = loss_of(lambda self, main, auxiliary, target: both(main, auxiliary, target))
WHOLE = loss_of(lambda self, out, target, weight=1: weight * both(*out, target))
CASES = {
    "tensor": (layers, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])), None),
    "sum": (layers, nn.CrossEntropyLoss(reduction="sum"), None),
    "unreduced": (layers, nn.CrossEntropyLoss(reduction="none"), None),
    "untraceable": (layers, loss_of(lambda self, out, y: F.cross_entropy(out, y) if out.sum() < 1e9 else 0), None),
    "tuple of one": (lambda self, x: (layers(self, x),), nn.CrossEntropyLoss(), tuple),
    "tuple, star": (pair, STAR, tuple),
    "tuple, spread": (pair, SPREAD, tuple),
    "tuple, whole": (pair, WHOLE, None),
    "tuple, optional target": (pair, loss_of(lambda self, main, aux, target=None: both(main, aux, target)), tuple),
    "list, several targets": (
        lambda self, x: [*pair(self, x)],
        loss_of(lambda self, out, *targets: both(*out, *targets)),
        None,
    ),
    "a weight first": (
        lambda self, x: (self.b.weight, layers(self, x), self.b.bias.exp().sum()),
        loss_of(lambda self, weight, out, total, y: F.cross_entropy(out, y) + weight.square().sum() + total),
        tuple,
    ),
    "list, star": (lambda self, x: list(pair(self, x)), STAR, tuple),
    "list, whole": (lambda self, x: list(pair(self, x)), WHOLE, None),
    "dict, spread": (named, SPREAD, lambda out: (out["main"], out["auxiliary"])),
    "dict, whole": (named, loss_of(lambda self, out, y: both(out["main"], out["auxiliary"], y)), None),
}


@pytest.mark.filterwarnings("ignore:The scalar")
@pytest.mark.parametrize("ids", [[0, 1, 2], [0]], ids=["three devices", "one device"])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_that_of_the_whole_batch(devices, ids, case):
    forward, loss, spread = CASES[case]
    model, loss = model_of(forward)(devices[0]), copy.deepcopy(loss).to(devices[0])
    net, criterion = fxdp.DataParallelModel(model, ids), fxdp.DataParallelCriterion(loss, ids)
    for labels in ([0, 1, 2, 2, 1, 0, -100, -100], [0, 1, 1, 2, -100, -100, 2], [1]):
        x, target = torch.randn(len(labels), 4), torch.tensor(labels)
        output = model(x.to(devices[0]))
        expected = loss(*(spread(output) if spread else [output]), target.to(devices[0]))
        found = [
            (value, torch.autograd.grad(value.sum(), list(model.parameters())))
            for value in (criterion(net(x), target), expected)
        ]
        assert_same(*found)


def test_outputs_stay_on_their_devices(devices):
    net = fxdp.DataParallelModel(nn.Linear(4, 5000).to(devices[0]))
    criterion = fxdp.DataParallelCriterion(nn.CrossEntropyLoss())
    virtual.traffic.clear()
    outputs = net(torch.randn(8, 4))
    criterion(outputs, torch.randint(9, (8,)))
    assert [(len(output), output.device) for output in outputs] == list(zip((3, 3, 2), devices, strict=True))
    assert virtual.traffic[0] < outputs[1].nbytes / 100


def test_outputs_that_the_user_has_taken_apart_and_keywords(devices):
    model, x, target = model_of(pair)(devices[0]), torch.randn(8, 4, device=devices[0]), torch.randint(3, (8,))
    outputs, on_device = fxdp.DataParallelModel(model)(x), target.to(devices[0])
    main, _ = zip(*outputs, strict=True)
    assert_same(
        fxdp.DataParallelCriterion(nn.CrossEntropyLoss())(main, target), F.cross_entropy(model(x)[0], on_device)
    )
    criterion, expected = fxdp.DataParallelCriterion(WHOLE), WHOLE(model(x), on_device, 3)
    assert_same([criterion(outputs, target, weight=3), criterion(model(x), target, weight=3)], [expected] * 2)


def test_allreduce(devices):
    inputs = [torch.randn(size, device=device, requires_grad=True) for device in devices for size in (2, 3)]
    results = fxdp.allreduce(2, *inputs)
    totals = [sum(tensor.cpu() for tensor in inputs[start::2]) for start in range(2)]
    assert_same(results, tuple(total.to(device) for device in devices for total in totals))
    grads = torch.autograd.grad(sum((i + 1) * result.sum().cpu() for i, result in enumerate(results)), inputs)
    assert [grad[0].item() for grad in grads] == [1 + 3 + 5, 2 + 4 + 6] * 3
    with pytest.raises(fxdp.FxdpError, match="number of tensors per device"):
        fxdp.allreduce(4, *inputs)
