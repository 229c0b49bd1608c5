"""Adds and removes the parameters that change nothing: zero biases and unit scales."""

from __future__ import annotations

from converter.layers import Layer
from converter.layers.entries import filled, is_filled_with
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.layers.originals import NEUTRAL


def set_bias(layer: Layer, wanted: bool) -> None:
    """Raises ValueError if the bias that should go is needed."""
    tensors = layer.tensors
    if not wanted:
        _remove(layer, "bias")
    elif "bias" in tensors:
        return
    elif layer.kind in RECURRENT:
        directions, rows, _ = tensors["input"].tensor.shape
        tensors["bias"] = filled(tensors["input"], 0, [directions, 2 * rows])
    elif layer.kind in NORMS:
        tensors["bias"] = filled(tensors["weight"], 0)
    elif layer.kind in (*CONVS, "linear"):
        tensors["bias"] = filled(tensors["weight"], 0, [layer.output_channels])
    else:
        raise ValueError(f"a {layer.kind} layer has no bias")


def remove_affine(layer: Layer) -> None:
    if layer.kind not in NORMS:
        raise ValueError("`affine` is for norms")
    for role in NEUTRAL:
        _remove(layer, role)


def is_neutral(layer: Layer) -> bool:
    entries = [(layer.tensors[role], value) for role, value in NEUTRAL.items() if role in layer.tensors]
    return layer.kind in NORMS and all(is_filled_with(entry, value) for entry, value in entries)


def _remove(layer: Layer, role: str) -> None:
    if role in layer.tensors:
        if not is_filled_with(layer.tensors[role], NEUTRAL[role]):
            raise ValueError(f"its {role} is not all {NEUTRAL[role]}s, so it cannot be left out")
        del layer.tensors[role]
