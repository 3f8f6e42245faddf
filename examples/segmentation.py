"""A segmentation net that returns a list of two outputs, with its criterion applied on each device.

Full-size score maps are too large to gather, so the loss is computed where they lie. Stock DataParallel then
gives one mean per device, and their average is wrong as soon as the shards hold unequal numbers of labelled pixels.
"""

import torch
from torch import Tensor, nn

CLASSES = 4
UNLABELLED = 255


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shallow = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8), nn.ReLU())
        self.deep = nn.Sequential(nn.Conv2d(8, 16, 3, padding=2, dilation=2), nn.GroupNorm(2, 16), nn.ReLU())
        self.head = nn.Conv2d(16, CLASSES, 1)
        self.auxiliary_head = nn.Conv2d(8, CLASSES, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        shallow = self.shallow(images)
        scores = self.head(self.deep(shallow)), self.auxiliary_head(shallow)
        return [nn.functional.interpolate(score, images.shape[2:], mode="bilinear") for score in scores]


def criterion(outputs: list[Tensor], target: Tensor) -> Tensor:
    main, auxiliary = (nn.functional.cross_entropy(scores, target, ignore_index=UNLABELLED) for scores in outputs)
    return main + 0.4 * auxiliary


def label(images: Tensor) -> Tensor:
    """Each pixel's brightest channel. In the last three images only the top row is labelled, as a border."""
    labels = images.argmax(1)
    labels[-3:] = UNLABELLED
    labels[-3:, 0] = CLASSES - 1
    return labels


example_inputs = (torch.randn(7, 3, 16, 16, generator=torch.Generator().manual_seed(0)),)

if __name__ == "__main__":
    from comparison import compare, two_devices

    with two_devices() as devices:
        compare(Segmenter, example_inputs, devices, criterion, target=label(example_inputs[0]))
