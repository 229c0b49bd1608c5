"""A vision transformer with a class token and a position parameter. Only the source fuses q, k and v."""

import torch
from torch import nn
from torch.nn import functional as F

from .attention import attend, attend_stock

PATCHES, WIDTH, HIDDEN = 6, 16, 40


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.proj(attend_stock(*self.qkv(x).reshape(*x.shape[:2], 3, WIDTH).unbind(2)))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, HIDDEN)
        self.fc2 = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = Mlp()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1, PATCHES + 1, WIDTH))
        self.patch_embed = nn.Conv2d(3, WIDTH, 4, 4)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(x))[:, 0])


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.position_embeddings = nn.Parameter(torch.zeros(1, PATCHES + 1, WIDTH))
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.projection = nn.Conv2d(3, WIDTH, kernel_size=4, stride=4)

    def forward(self, image):
        patches = self.projection(image).permute(0, 2, 3, 1).flatten(1, 2)
        return torch.cat([self.class_token.repeat(len(image), 1, 1), patches], 1) + self.position_embeddings


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.ModuleDict(
            {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
        )
        self.intermediate = nn.Linear(WIDTH, HIDDEN)
        self.output = nn.Linear(HIDDEN, WIDTH)
        self.layernorm_before = nn.LayerNorm(WIDTH)
        self.layernorm_after = nn.LayerNorm(WIDTH)

    def forward(self, h):
        normed, attention = self.layernorm_before(h), self.attention
        h = h + attention.out(attend(attention.query(normed), attention.key(normed), attention.value(normed)))
        return h + self.output(F.gelu(self.intermediate(self.layernorm_after(h))))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = nn.Sequential(EncoderLayer(), EncoderLayer())
        self.classifier = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))

    def forward(self, image):
        return self.classifier(self.encoder(self.embeddings(image))[:, 0])


def inputs(generator):
    # One image: for a larger fixed batch, the dynamo exporter stores a class token for each.
    return (torch.randn(1, 3, 8, 12, generator=generator),)
