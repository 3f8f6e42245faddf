"""A mesh autoencoder that keeps tensors in plain lists and allocates on a stored device.

Stock DataParallel copies only parameters and buffers, so the second replica reaches for tensors on the first device.
"""

import torch
from torch import Tensor, nn

VERTICES = (32, 16, 8)  # of a closed strip, from fine to coarse
CHANNELS = (3, 8, 16)
SPIRAL = (0, 1, -1, 2, -2)  # each vertex's neighbourhood, as steps along the strip


def spiral_indices(vertices: int) -> Tensor:
    return ((torch.arange(vertices)[:, None] + torch.tensor(SPIRAL)) % vertices).flatten()


def pooling_matrix(coarse: int) -> Tensor:
    """Averages each pair of vertices."""
    return torch.eye(coarse).repeat_interleave(2, dim=1) / 2


def first_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(accelerator.type, 0) if accelerator else torch.device("cpu")


class SpiralConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels * len(SPIRAL), out_channels)

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return self.linear(x.index_select(1, indices).view(x.shape[0], x.shape[1], -1))


class MeshAutoencoder(nn.Module):
    def __init__(self, latent: int = 6) -> None:
        super().__init__()
        self.device = first_device()
        self.spirals = [spiral_indices(count).to(self.device) for count in VERTICES[:-1]]
        self.down = [pooling_matrix(count).to(self.device) for count in VERTICES[1:]]
        self.up = [2 * matrix.t() for matrix in self.down]

        levels = range(len(self.down))
        self.encoder = nn.ModuleList(SpiralConv(CHANNELS[level], CHANNELS[level + 1]) for level in levels)
        self.decoder = nn.ModuleList(SpiralConv(CHANNELS[level + 1], CHANNELS[level]) for level in levels)
        self.to_latent = nn.Linear(VERTICES[-1] * CHANNELS[-1], latent)
        self.from_latent = nn.Linear(latent, VERTICES[-1] * CHANNELS[-1])

    def forward(self, x: Tensor) -> Tensor:
        for level, conv in enumerate(self.encoder):
            x = self.down[level] @ nn.functional.elu(conv(x, self.spirals[level]))
        x = self.from_latent(self.to_latent(x.flatten(1))).view(-1, VERTICES[-1], CHANNELS[-1])
        for level in reversed(range(len(self.decoder))):
            x = self.decoder[level](self.up[level] @ nn.functional.elu(x), self.spirals[level])

        movable = torch.ones(VERTICES[0], 1, device=self.device)
        movable[0] = 0  # the first vertex anchors the mesh at the origin
        return x * movable


criterion = nn.functional.mse_loss
example_inputs = (torch.randn(7, VERTICES[0], 3, generator=torch.Generator().manual_seed(0)),)

if __name__ == "__main__":
    from comparison import compare, two_devices

    with two_devices() as devices:
        compare(MeshAutoencoder, example_inputs, devices, criterion, target=example_inputs[0])
