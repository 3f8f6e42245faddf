"""Models in which random numbers or rounding could pass for a fault."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def every_noise(self, x):
    hidden = self.drop(self.a(x))
    hidden = F.dropout(hidden, 0.6) + torch.randn_like(hidden) + F.rrelu(hidden, training=True)
    hidden = hidden + hidden * hidden.new_empty(hidden.shape[0], 1).bernoulli_(0.8) / 0.8
    hidden = hidden + hidden * (torch.rand_like(hidden) > 0.5) + F.gumbel_softmax(hidden)
    hidden = checkpoint(F.dropout, hidden, 0.2, use_reentrant=False) + torch.randint_like(hidden, 3)
    tokens = hidden.view(-1, 1, 2, 2)
    tokens = self.attention(*[tokens[:, 0]] * 3)[0] + F.scaled_dot_product_attention(*[tokens] * 3, dropout_p=0.3)[:, 0]
    return tokens.flatten(1)


NOISY = {"drop": lambda _: nn.Dropout(), "attention": lambda _: nn.MultiheadAttention(2, 1, 0.5, batch_first=True)}


def deep_network():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block))
