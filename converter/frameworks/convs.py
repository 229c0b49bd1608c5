"""Spells the frameworks' conv settings in ONNX's terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def per_axis(value: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if value is None or isinstance(value, int):
        return (1 if value is None else value,) * rank
    return tuple(value) * rank if len(value) == 1 else tuple(value)


def geometry(rank: int, strides: Any, dilations: Any, group: int = 1) -> dict[str, Any]:
    return {"strides": per_axis(strides, rank), "dilations": per_axis(dilations, rank), "group": group}


def named_padding(name: str, spans: Sequence[int]) -> dict[str, Any]:
    """`spans` are the dilated kernel's extents."""
    name, zeros = name.lower(), (0,) * len(spans)
    if name == "same":
        return {"auto_pad": "SAME_UPPER"}
    if name == "causal":
        return {"pads": (*(span - 1 for span in spans), *zeros)}
    # ONNX pads with anything but zeros in a node of its own, before a conv that has no pads.
    return {"pads": zeros * 2} if name == "valid" else {"pads": zeros * 2, "padding_mode": name}


def transposed_edges(name: str, span: int, stride: int, output_padding: int | None = None) -> tuple[int, int]:
    """The zeros that Keras and JAX put round the spread-out input, for "same" or "valid"."""
    if name.lower() == "valid":
        return span - 1, span - 1 + (max(stride - span, 0) if output_padding is None else output_padding)
    total = span - 2 + (stride if output_padding is None else span % 2 + output_padding)
    before = min(total - total // 2, span - 1)
    return before, total - before


def transposed_padding(edges: Sequence[Sequence[int]], spans: Sequence[int]) -> dict[str, Any]:
    begins, ends = ([span - 1 - edge[side] for edge, span in zip(edges, spans)] for side in (0, 1))
    return {
        "pads": (*begins, *(max(end, 0) for end in ends)),
        "output_padding": tuple(max(-end, 0) for end in ends),
    }
