import torch
from torch import nn

from fxdp.model.likeness import likeness


def layer(number):
    made = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))
    made.number, made.scales = number, {"name": f"layers.{number}", "values": torch.ones(2)}
    return made


def test_layers_may_differ_in_labels_and_in_dynamos_marks():
    first, second = layer(1), layer(2)
    torch._dynamo.mark_static_address(first.scales["values"])
    found = likeness(first, second)
    assert found.labels == {1, "layers.1"} and found.counterpart(first.scales["values"]) is second.scales["values"]


def test_they_may_not_differ_in_which_objects_are_the_same():
    first, second = layer(1), layer(1)
    first.extra, second.extra = torch.ones(2), second.scales["values"]
    assert likeness(first, second) is None and likeness(second, first) is None
