"""A backbone whose ``features``, ``logits`` and ``forward`` are attached with ``types.MethodType``.

A bound method remembers its instance, so under stock DataParallel every replica runs the first device's layers.
"""

import types
from typing import Any

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.norm = nn.GroupNorm(2, 8)
        self.block = nn.Conv2d(8, 8, 3, padding=1)


def features(self: Any, images: Tensor) -> Tensor:
    x = self.norm(self.stem(images)).relu()
    return x + self.block(x).relu()


def logits(self: Any, feature_map: Tensor) -> Tensor:
    return self.last_linear(feature_map.mean((2, 3)))


def forward(self: Any, images: Tensor) -> Tensor:
    return self.logits(self.features(images))


def classifier(classes: int = 10) -> Backbone:
    """Give a backbone a common interface without subclassing it, as model zoos do."""
    model: Any = Backbone()
    model.last_linear = nn.Linear(8, classes)
    model.features = types.MethodType(features, model)
    model.logits = types.MethodType(logits, model)
    model.forward = types.MethodType(forward, model)
    return model


example_inputs = (torch.randn(7, 3, 16, 16, generator=torch.Generator().manual_seed(0)),)

if __name__ == "__main__":
    from comparison import compare, two_devices

    with two_devices() as devices:
        compare(classifier, example_inputs, devices)
