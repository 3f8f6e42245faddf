import torch
import torch.nn.functional as F
from torch import nn

from fxdp.passes.rewrite.criterion import split_criterion
from tests.support.parity import layers
from tests.support.programs import after, calls, marked, node_named


def test_a_mean_loss_becomes_terms_and_their_true_denominator():
    program, rows = after(split_criterion, layers, criterion=nn.CrossEntropyLoss(), target=torch.randint(3, (6,)))
    assert node_named(program.graph, "cross_entropy").kwargs["reduction"] == "none"
    assert marked(program.graph, "loss_terms") == ["cross_entropy"]
    in_criterion = ["cross_entropy", "widen", "target_weights", "sum", "widen", "sum", "truediv", "to"]
    assert marked(program.graph, "criterion") == in_criterion
    assert rows[-1].done.endswith("count or weight of valid labels")


def test_a_loss_in_the_model_is_split_too():
    program, _ = after(split_criterion, lambda s, x: F.mse_loss(s.a(x), x, reduction="sum"))
    assert calls(program.graph.nodes) == ["linear", "mse_loss", "widen", "sum", "to"]
    assert marked(program.graph, "criterion") == []


def test_a_loss_without_a_batch_is_left_alone():
    program, rows = after(split_criterion, lambda s, x: x * F.mse_loss(s.a.weight, s.a.weight.T))
    assert marked(program.graph, "loss_terms") == rows == []
