"""A Llama-like decoder with RMS norms and a gated MLP. Only the target fuses q, k and v."""

import torch
from torch import nn
from torch.nn import functional as F

from .attention import attend, attend_stock

VOCABULARY, WIDTH, HIDDEN = 30, 16, 40


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.v_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.o_proj(attend_stock(self.q_proj(x), self.k_proj(x), self.v_proj(x), causal=True))


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Attention()
        self.mlp = GatedMLP()
        self.input_layernorm = RMSNorm()
        self.post_attention_layernorm = RMSNorm()

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([DecoderLayer(), DecoderLayer()])
        self.norm = RMSNorm()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.wqkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.wo = nn.Linear(WIDTH, WIDTH, bias=False)
        self.ffn_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.w_up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.w_gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.w_down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, h):
        h = h + self.wo(attend(*self.wqkv(self.attention_norm(h)).chunk(3, dim=-1), causal=True))
        normed = self.ffn_norm(h)
        return h + self.w_down(self.w_up(normed) * F.silu(self.w_gate(normed)))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.output = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks = nn.Sequential(Block(), Block())
        self.final_norm = nn.RMSNorm(WIDTH, eps=1e-6)

    def forward(self, tokens):
        return self.output(self.final_norm(self.blocks(self.tok_embeddings(tokens))))


def inputs(generator):
    return (torch.randint(VOCABULARY, (2, 7), generator=generator),)
