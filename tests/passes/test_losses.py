"""Losses equal one device's, and the outputs that they are computed from stay on their devices."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp.runtime.ops import losses
from tests.support.costs import change_costs
from tests.support.parity import assert_trains_like_one_device, layers, model_of

CLASSES = 200


def wide(forward=lambda self, x: self.wide(self.a(x))):
    return model_of(forward, wide=lambda _: nn.Linear(4, CLASSES))


def with_target(make_target):
    return lambda rows: {"x": torch.randn(rows, 24, 4), "target": make_target(rows)}


def labels(rows):
    target = torch.randint(CLASSES, (rows, 24))
    target[0, 3:] = target[rows // 2 + 1 :] = -100  # the last shard has no valid label
    return target


def scores(rows):
    return torch.rand(rows, 24, CLASSES)


def class_weights(out):
    return torch.linspace(0.1, 3, CLASSES, device=out.device)


def dice(out, target):
    return 1 - 2 * (out.sigmoid() * target).sum() / (out.sigmoid().sum() + target.sum())


def focal(out, target):
    terms = F.cross_entropy(out.transpose(1, 2), target, reduction="none")
    return ((1 - (-terms).exp()) ** 2 * terms).sum() / (target != -100).sum().clamp(min=1)


def masked_by_index(out, target):
    return F.cross_entropy(out[target != -100], target[target != -100])


def signs(target):
    return torch.where(target > 0.5, 1.0, -1.0)


def flat(tensor):
    return tensor.flatten(0, 1)


LOSSES = {
    "cross entropy": (labels, lambda out, y: F.cross_entropy(flat(out), flat(y))),
    "weights and smoothing": (
        labels,
        lambda out, y: F.cross_entropy(out.transpose(1, 2), y, class_weights(out), label_smoothing=0.1),
    ),
    "soft labels": (scores, lambda out, y: F.cross_entropy(flat(out), flat(y), class_weights(out))),
    "nll sum": (labels, lambda out, y: F.nll_loss(flat(out).log_softmax(-1), flat(y), reduction="sum")),
    "unreduced": (labels, lambda out, y: F.cross_entropy(flat(out), flat(y), reduction="none")),
    "batchmean": (scores, lambda out, y: F.kl_div(flat(out).log_softmax(-1), flat(y), reduction="batchmean")),
    "regression": (
        scores,
        lambda out, y: {
            loss.__name__: loss(out, y) for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss)
        },
    ),
    "weighted mse": (scores, lambda out, y: F.mse_loss(out, y, weight=y + 1)),
    "binary": (
        scores,
        lambda out, y: (
            F.binary_cross_entropy_with_logits(out, y, pos_weight=class_weights(out)),
            F.binary_cross_entropy(out.sigmoid(), y),
            F.multilabel_soft_margin_loss(flat(out), flat(y)),
            F.poisson_nll_loss(out, y),
        ),
    ),
    "margins": (
        scores,
        lambda out, y: (
            F.soft_margin_loss(out, signs(y)),
            F.hinge_embedding_loss(out, signs(y)),
            F.margin_ranking_loss(out, y, signs(y)),
            F.cosine_embedding_loss(flat(out), flat(y), signs(flat(y)[:, 0])),
            F.triplet_margin_loss(flat(out), flat(y), flat(y).square()),
            F.multi_margin_loss(flat(out), flat(y).argmax(-1)),
        ),
    ),
    "dice": (scores, dice),
    "focal": (labels, focal),
    "masked mean": (scores, lambda out, y: ((out - y).abs() * (y > 0.5)).sum() / (y > 0.5).sum()),
    "masked by index": (labels, masked_by_index),
    "masked regression": (scores, lambda out, y: F.mse_loss(out[(keep := y > 0.2)], y[keep]) + out[y > 2].sum()),
    "statistics": (scores, lambda out, y: [out.var(), out.std((0, 1)), out.max(), out.amin((0, 2)), out.norm()]),
}


def assert_outputs_stayed(rows):
    output_bytes = rows * 24 * CLASSES * 4
    assert fxdp.virtual.traffic[0] < output_bytes / 5


@pytest.mark.parametrize("name", LOSSES)
def test_criterion(devices, capture, name):
    make_target, loss = LOSSES[name]

    def call(net, model, **given):
        fxdp.virtual.traffic.clear()
        return net(**given)

    inputs = with_target(make_target)
    assert_trains_like_one_device(
        wide(), devices, inputs, criterion=lambda: loss, capture=capture, call=call, rows=(3, 7)
    )
    if torch.__version__ >= "2.14" or name not in ("soft labels", "masked by index"):  # 2.11 cannot trace these
        assert_outputs_stayed(7)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}], ids=str)
def test_large_logits_are_taken_in_pieces(devices, capture, monkeypatch, options):
    seen = []

    def cross_entropy(logits, *args, **kwargs):
        seen.append((logits.device, len(logits)))
        return F.cross_entropy(logits, *args, **kwargs)

    def loss(out, y):
        return F.cross_entropy(flat(out), flat(y), class_weights(out), **options)

    change_costs(monkeypatch.setattr, loss_piece_bytes=15 * CLASSES * 4)
    monkeypatch.setattr(losses, "F", SimpleNamespace(cross_entropy=cross_entropy))
    inputs = with_target(labels)
    assert_trains_like_one_device(wide(), devices, inputs, criterion=lambda: loss, capture=capture, rows=(7,))
    assert [sum(rows for where, rows in seen if where == device) for device in devices] == [72, 48, 48]
    assert max(rows for _, rows in seen) <= 15


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "reduction": "sum"}], ids=str)
def test_transposed_logits_are_taken_as_rows(devices, monkeypatch, options):
    ranks = set()

    def cross_entropy(logits, *args, **kwargs):
        ranks.add(logits.dim())
        return F.cross_entropy(logits, *args, **kwargs)

    monkeypatch.setattr(losses, "F", SimpleNamespace(cross_entropy=cross_entropy))
    build = wide(lambda self, x, target: F.cross_entropy(self.wide(self.a(x)).transpose(1, 2), target, **options))
    assert_trains_like_one_device(build, devices, with_target(labels), rows=(7,))
    assert ranks == {2}


def test_loss_inside_the_model(devices):
    build = wide(lambda self, x, target: F.cross_entropy(self.wide(self.a(x)).transpose(1, 2), target))

    def call(net, model, **given):
        fxdp.virtual.traffic.clear()
        return net(**given)

    assert_trains_like_one_device(build, devices, with_target(labels), call=call, rows=(7,))
    assert_outputs_stayed(7)


def scored(rows):
    return {"x": torch.randn(rows, 4), "target": torch.rand(rows, 3)}


class LearntTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat, self.last = nn.Parameter(torch.tensor(0.3)), None

    def forward(self, outs, target):
        self.last = outs["main"].detach()
        return F.mse_loss(outs["main"] * self.heat.exp(), target) + self.heat + 0.4 * F.l1_loss(outs["aux"][0], target)


@pytest.mark.parametrize("return_outputs", [False, True])
def test_criterion_with_parameters_on_a_structured_output(devices, capture, return_outputs):
    build = model_of(lambda self, x: {"main": layers(self, x), "aux": [self.b(x)]})
    options = {"criterion": LearntTemperature, "capture": capture, "return_outputs": return_outputs}
    assert_trains_like_one_device(build, devices, scored, rows=(7, 4, 1), **options)


def test_loss_that_couples_samples(devices, capture):
    def contrastive(out, target):
        return F.cross_entropy(out @ target.T, torch.arange(len(out), device=out.device))

    options = {"criterion": lambda: contrastive, "capture": capture, "spread": False}
    assert_trains_like_one_device(model_of(layers), devices, scored, rows=(12, 7), **options)


def test_criterion_that_cannot_be_captured_leaves_the_model_in_the_graph_form(devices):
    def branching(out, target):
        return F.mse_loss(out, target) if out.sum() > 0 else F.l1_loss(out, target)

    net = assert_trains_like_one_device(model_of(layers), devices, scored, criterion=lambda: branching)
    assert any(row.done == "runs once, on the gathered output" for row in fxdp.report(net).rows)


def test_ctc(devices, capture):
    def ctc(out, target):
        lengths = torch.full_like(target["lengths"], out.size(1))
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), target["labels"], lengths, target["lengths"])

    inputs = with_target(
        lambda rows: {"labels": torch.randint(1, 9, (rows, 5)), "lengths": torch.randint(1, 6, (rows,))}
    )
    assert_trains_like_one_device(wide(), devices, inputs, criterion=lambda: ctc, capture=capture)


def test_no_valid_label_at_all_is_nan_as_on_one_device(devices, capture):
    inputs = lambda rows: {"x": torch.randn(rows, 4), "target": torch.full((rows,), -100)}  # noqa: E731
    assert_trains_like_one_device(model_of(layers), devices, inputs, criterion=nn.CrossEntropyLoss, capture=capture)


def test_target_key_and_calls_without_it(devices, capture):
    model = model_of(layers)(devices[0])
    net = fxdp.parallelize(model, devices, criterion=nn.MSELoss(), target_key="y", capture=capture)
    x, y = torch.randn(7, 4, device=devices[0]), torch.randn(7, 3)
    torch.testing.assert_close(net(x), model(x))
    torch.testing.assert_close(net(x, y=y), F.mse_loss(model(x), y.to(devices[0])))


def shifting_mask(out, target):
    keep = target[:, 0] > target[:, 0].median()
    first = out.detach()[keep]
    keep.copy_(keep.flip(0))
    return first * target[keep]


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: out[y[:, 0] > 0.5] * y[(y[:, 0] > 0.5).flip(0)],
        shifting_mask,
        lambda out, y: out.T[y.T > 0.5],
        lambda out, y: (out[y > 0.3].max(), out[y > 0.3].var(), out[y > 0.3].cumsum(0)),
        lambda out, y: out[y[:, 0] > 0.5].view(-1).sum() / len(out[y[:, 0] > 0.5]),
        lambda out, y: out[y[:, 0] > 0.5] - out[y[:, 0] > 0.5].mean(0),
    ],
    ids=["two masks", "mask written", "transposed", "extremes", "length as a number", "centred"],
)
def test_selections_that_must_not_be_split_naively(devices, loss):
    def inputs(rows):
        return {"x": torch.randn(rows, 4), "target": torch.linspace(0, 1, rows * 3).view(rows, 3)}

    assert_trains_like_one_device(model_of(layers), devices, inputs, criterion=lambda: loss)
