"""The models that are timed, each at full size and in a tiny variant of the same architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]

TINY_CLASSES = 10
TINY_VOCABULARY = 64


@dataclass(frozen=True)
class TrainingJob:
    build: Callable[[], nn.Module]
    batch: Callable[..., Batch]  # from a number of rows and a device, and for text optionally a length
    rows_per_replica: int
    lengths: range = range(0)  # of text, for the rows that vary it


def build_model(workload: TrainingJob, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:  # initialising on the GPU saves seconds per model
        return workload.build().to(device).train()


def criterion(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


class Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens).logits


def images(rows: int, device: torch.device, size: int = 224, classes: int = 1000) -> Batch:
    return torch.randn(rows, 3, size, size, device=device), torch.randint(classes, (rows,), device=device)


def sentences(rows: int, device: torch.device, length: int = 128, vocabulary: int = 30000) -> Batch:
    return torch.randint(vocabulary, (rows, length), device=device), torch.randint(2, (rows,), device=device)


def documents(rows: int, device: torch.device, length: int = 512, vocabulary: int = 30000) -> Batch:
    tokens = torch.randint(vocabulary, (rows, length), device=device)
    return tokens, tokens.roll(-1, 1)


# The libraries are imported on use, so that a run needs only those of the models it names.


def vision_model(name: str, **options: Any) -> nn.Module:
    from torchvision import models  # type: ignore[import-untyped]

    return getattr(models, name)(**options)


def resnet50() -> nn.Module:
    model = vision_model("resnet50")
    # With residual branches at full scale, fp16 rounding alone changes most of the gradient, and no check could
    # tell a right one from a wrong one. The work per step is the same.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.1)
    return model


def tiny_resnet() -> nn.Module:
    from torchvision.models.resnet import Bottleneck, ResNet  # type: ignore[import-untyped]

    return ResNet(Bottleneck, [1, 1, 1, 1], num_classes=TINY_CLASSES, width_per_group=4)


def vit(name: str, **options: Any) -> nn.Module:
    model: Any = vision_model(name, **options)
    # The head starts at zero, which would make every other gradient zero and the agreement check empty.
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def bert(**config: Any) -> nn.Module:
    import transformers

    return Logits(transformers.BertForSequenceClassification(transformers.BertConfig(**config)))


def gpt2(**config: Any) -> nn.Module:
    import transformers

    return Logits(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **config)))


FULL = {
    "resnet50": TrainingJob(resnet50, images, 32),
    "mobilenet_v3": TrainingJob(partial(vision_model, "mobilenet_v3_large"), images, 32),
    "vit_b_16": TrainingJob(partial(vit, "vit_b_16"), images, 32),
    "bert-base": TrainingJob(bert, sentences, 8, range(64, 193)),
    "gpt2": TrainingJob(gpt2, documents, 4, range(384, 641)),
}

_tiny_images = partial(images, size=48, classes=TINY_CLASSES)
_TINY_VIT = {"image_size": 48, "patch_size": 16, "num_layers": 1, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 32}
_TINY_TRANSFORMER = {"vocab_size": TINY_VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

TINY = {
    "resnet50": TrainingJob(tiny_resnet, _tiny_images, 4),
    "mobilenet_v3": TrainingJob(partial(vision_model, "mobilenet_v3_small", width_mult=0.25), _tiny_images, 4),
    "vit_b_16": TrainingJob(partial(vit, "VisionTransformer", **_TINY_VIT), _tiny_images, 4),
    "bert-base": TrainingJob(
        partial(bert, intermediate_size=32, **_TINY_TRANSFORMER),
        partial(sentences, length=6, vocabulary=TINY_VOCABULARY),
        4,
        range(17, 48),
    ),
    "gpt2": TrainingJob(
        partial(gpt2, bos_token_id=0, eos_token_id=0, **_TINY_TRANSFORMER),
        partial(documents, length=6, vocabulary=TINY_VOCABULARY),
        4,
        range(17, 48),
    ),
}
