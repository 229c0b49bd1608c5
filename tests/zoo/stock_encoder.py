"""An encoder made of nn.TransformerEncoderLayer. The target builds its own on nn.MultiheadAttention."""

import torch
from torch import nn

WIDTH, HEADS, HIDDEN = 16, 2, 40


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_proj = nn.Linear(10, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classifier = nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.classifier(self.encoder(self.input_proj(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mha = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, h):
        h = self.ln_1(h + self.mha(h, h, h, need_weights=False)[0])
        return self.ln_2(h + self.feed_forward(h))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.embed = nn.Linear(10, WIDTH)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, frames):
        return self.head(self.blocks(self.embed(frames)))


def inputs(generator):
    return (torch.randn(2, 7, 10, generator=generator),)
