"""The PyTorch models that compute what the benchmark's ONNX files do."""

import torch
from torch import nn
from torch.nn import functional

from examples.arcface.arcface_pytorch import iresnet

HEAD_WIDTH = 32


def arcface(width):
    return iresnet(width=width, embedding=8 * width)


class Chain(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


def rotated(x):
    half = HEAD_WIDTH // 2
    angles = (torch.arange(x.shape[2])[:, None] * 1e4 ** (-torch.arange(half) / half)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        y = self.first_norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Decoder(nn.Sequential):
    def __init__(self, blocks, width):
        words = 16 * width
        layers = nn.Sequential(*(Block(width) for _ in range(blocks)))
        super().__init__(
            nn.Embedding(words, width), layers, nn.RMSNorm(width, 1e-6), nn.Linear(width, words, bias=False)
        )
