"""A BERT-like encoder with separate q, k and v. The target defines k and v before q."""

import torch
from torch import nn
from torch.nn import functional as F

from .attention import attend, attend_stock

VOCABULARY, POSITIONS, WIDTH, HIDDEN = 30, 12, 16, 40


def positions(ids):
    """Count the tokens that are not padding. Given a fixed range, exporters drop the unused rows."""
    return ids.ne(0).long().cumsum(1)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(POSITIONS, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, ids, types):
        x = self.word_embeddings(ids) + self.token_type_embeddings(types)
        return self.LayerNorm(x + self.position_embeddings(positions(ids)))


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.output = Output(WIDTH)

    def forward(self, x):
        return self.output(attend(self.query(x), self.key(x), self.value(x)), x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.intermediate = nn.Linear(WIDTH, HIDDEN)
        self.output = Output(HIDDEN)

    def forward(self, x):
        x = self.attention(x)
        return self.output(F.gelu(self.intermediate(x)), x)


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = nn.Sequential(Layer(), Layer())
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, types):
        return self.pooler(self.encoder(self.embeddings(ids, types))[:, 0]).tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)
        self.ffn = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.attn_norm = nn.LayerNorm(WIDTH)
        self.ffn_norm = nn.LayerNorm(WIDTH)

    def forward(self, h):
        h = self.attn_norm(h + self.out_proj(attend_stock(self.q_proj(h), self.k_proj(h), self.v_proj(h))))
        return self.ffn_norm(h + self.ffn(h))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_emb = nn.Embedding(VOCABULARY, WIDTH)
        self.seg_emb = nn.Embedding(2, WIDTH)
        self.pos_emb = nn.Embedding(POSITIONS, WIDTH)
        self.emb_norm = nn.LayerNorm(WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.pool = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, tokens, segments):
        h = self.tok_emb(tokens) + self.pos_emb(positions(tokens)) + self.seg_emb(segments)
        return self.pool(self.blocks(self.emb_norm(h))[:, 0])


def inputs(generator):
    return torch.randint(VOCABULARY, (2, 7), generator=generator), torch.randint(
        2, (2, 7), generator=generator
    )
