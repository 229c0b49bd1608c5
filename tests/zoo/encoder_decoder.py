"""A translation model with cross attention, and two embeddings of equal shape."""

import torch
from torch import nn
from torch.nn import functional as F

from .attention import attend, attend_stock

VOCABULARY, WIDTH, HIDDEN = 30, 16, 40


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, memory, causal=False):
        return self.out_proj(attend(self.q_proj(x), self.k_proj(memory), self.v_proj(memory), causal))


class Layer(nn.Module):
    def __init__(self, is_decoder):
        super().__init__()
        self.self_attn = Attention()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        if is_decoder:
            self.encoder_attn = Attention()
            self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, HIDDEN)
        self.fc2 = nn.Linear(HIDDEN, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, memory):
        x = self.self_attn_layer_norm(x + self.self_attn(x, x, causal=memory is not None))
        if memory is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, memory))
        return self.final_layer_norm(x + self.fc2(F.relu(self.fc1(x))))


class Stack(nn.Module):
    def __init__(self, is_decoder):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Layer(is_decoder), Layer(is_decoder)])

    def forward(self, ids, memory=None):
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, memory)
        return x


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Stack(is_decoder=False)
        self.decoder = Stack(is_decoder=True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, decoder_ids):
        return self.lm_head(self.decoder(decoder_ids, self.encoder(ids)))


class MultiHead(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.causal = causal
        self.w_q = nn.Linear(WIDTH, WIDTH)
        self.w_k = nn.Linear(WIDTH, WIDTH)
        self.w_v = nn.Linear(WIDTH, WIDTH)
        self.w_o = nn.Linear(WIDTH, WIDTH)

    def forward(self, h, context):
        return self.w_o(attend_stock(self.w_q(h), self.w_k(context), self.w_v(context), self.causal))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))


class EncoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = MultiHead()
        self.ff = feed_forward()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, h):
        h = self.norm1(h + self.attention(h, h))
        return self.norm2(h + self.ff(h))


class DecoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attention = MultiHead(causal=True)
        self.cross_attention = MultiHead()
        self.ff = feed_forward()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(WIDTH) for _ in range(3))

    def forward(self, h, context):
        h = self.norm1(h + self.self_attention(h, h))
        h = self.norm2(h + self.cross_attention(h, context))
        return self.norm3(h + self.ff(h))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.src_embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.tgt_embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.enc_blocks = nn.Sequential(EncoderBlock(), EncoderBlock())
        self.dec_blocks = nn.ModuleList([DecoderBlock(), DecoderBlock()])
        self.generator = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, src, tgt):
        context, h = self.enc_blocks(self.src_embedding(src)), self.tgt_embedding(tgt)
        for block in self.dec_blocks:
            h = block(h, context)
        return self.generator(h)


def inputs(generator):
    return tuple(torch.randint(VOCABULARY, (2, length), generator=generator) for length in (7, 5))
