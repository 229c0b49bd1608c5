"""The weightless part of multi-head attention, shared by the zoo's transformers."""

import torch
from torch.nn import functional as F

HEADS = 2


def attend(query, key, value, causal=False):
    """Attention spelled out in matrix products, on tensors of shape [batch, length, width]."""
    query, key, value = map(_split_heads, (query, key, value))
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    if causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return _merge_heads(scores.softmax(-1) @ value)


def attend_stock(query, key, value, causal=False):
    """The same through PyTorch's own function, which exporters decompose in their own way."""
    heads = map(_split_heads, (query, key, value))
    return _merge_heads(F.scaled_dot_product_attention(*heads, is_causal=causal))


def _split_heads(x):
    return x.reshape(x.shape[0], x.shape[1], HEADS, -1).transpose(1, 2)


def _merge_heads(x):
    return x.transpose(1, 2).flatten(2)
