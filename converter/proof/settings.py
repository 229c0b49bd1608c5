"""Compares the settings of an ONNX layer with those of a live module: what no weights file carries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from converter.layers.layer import CONVS, NORMS, Layer
from converter.layers.padding import Geometry
from converter.mapping.target import Module

# ONNX stores epsilon as float32.
_EPSILON_TOLERANCE = 1e-6

Pads = tuple[int, ...]


class Difference(NamedTuple):
    """`fixable` says that other weights can make up for it."""

    setting: str
    onnx: Any
    target: Any
    fixable: bool = False

    def __str__(self) -> str:
        return f"{self.setting} is {_shown(self.onnx)} in the ONNX model but {_shown(self.target)} in yours"


def differences(
    layer: Layer, module: Module, observed_input_shape: Sequence[int] | None = None
) -> list[Difference]:
    """A setting that either side does not state is not compared.

    `observed_input_shape`, with channels first, is what the module was given in a run. It shows whether
    the model pads the input itself, before a conv that has no padding.
    """
    ours, theirs = layer.attributes, module.attributes
    if layer.kind in CONVS and module.kind in CONVS:
        return list(_conv_differences(layer, theirs, observed_input_shape))
    if layer.kind in NORMS and module.kind in NORMS:
        return list(_norm_differences(layer, module))
    if layer.kind == module.kind == "gru" and "linear_before_reset" in theirs:
        wanted, got = ("after" if side.get("linear_before_reset") else "before" for side in (ours, theirs))
        if wanted != got:
            return [Difference("the reset gate", f"{wanted} the hidden matmul", f"{got} it")]
    return []


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(list(value) if isinstance(value, tuple) else value)


def _norm_differences(layer: Layer, module: Module) -> Iterator[Difference]:
    ours, theirs = layer.attributes.get("epsilon"), module.attributes.get("epsilon")
    if ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=_EPSILON_TOLERANCE):
        yield Difference("epsilon", ours, theirs, fixable=layer.kind == module.kind == "batch_norm")
    channels = next((math.prod(entry.tensor.shape) for entry in layer.tensors.values()), None)
    ours = channels if layer.kind == "instance_norm" else layer.attributes.get("groups")
    theirs = channels if module.kind == "instance_norm" else module.attributes.get("groups")
    if ours is None or theirs is None:
        return
    if ours != theirs:
        yield Difference("the group count", ours, theirs)
    elif module.attributes.get("interleaved") and ours not in (1, channels):
        yield Difference("grouping", "by adjacent channels", "interleaved (set pytorch_compatible=True)")


def _conv_differences(
    layer: Layer, theirs: Mapping[str, Any], observed: Sequence[int] | None
) -> Iterator[Difference]:
    ours, geometry = layer.attributes, Geometry(layer)
    ones = (1,) * geometry.rank
    found = []
    for setting, key in (
        ("stride", "strides"),
        ("dilation", "dilations"),
        ("input dilation", "input_dilations"),
    ):
        if key in theirs and tuple(theirs[key]) != tuple(ours.get(key) or ones):
            found.append(Difference(setting, tuple(ours.get(key) or ones), tuple(theirs[key])))
    yield from found
    if "group" in theirs and theirs["group"] != ours.get("group", 1):
        yield Difference("the group count", ours.get("group", 1), theirs["group"])
    # Padding means nothing until the geometry agrees.
    if found or not ("pads" in theirs or "auto_pad" in theirs):
        return
    if geometry.is_transposed:
        yield from _cropping_differences(ours, theirs, geometry, observed)
        return
    # "Same" padding depends on the size only modulo the stride, so these cases stand for every size.
    for offset in range(max(geometry.strides, default=1)):
        axes = zip(geometry.sizes, geometry.extents, geometry.strides)
        sizes = [size or extent * stride + offset for size, extent, stride in axes]
        wanted, got = (geometry.pads(side, sizes) or () for side in (ours, theirs))
        if _windows(wanted, geometry, sizes) == _windows(got, geometry, sizes):
            continue
        if any(got) or "padding_mode" in theirs or not _padded_before(wanted, geometry.sizes, observed):
            yield Difference("padding", _described(ours, wanted), _described(theirs, got))
        return


def _windows(pads: Pads, geometry: Geometry, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Where the windows start on each axis, and how many there are. Padding that none reaches is moot."""
    axes = zip(pads, pads[geometry.rank :], geometry.extents, geometry.strides, sizes)
    return [(begin, (begin + size + end - extent) // stride) for begin, end, extent, stride, size in axes]


def _padded_before(pads: Pads, sizes: Sequence[int | None], observed: Sequence[int] | None) -> bool:
    if observed is None or len(observed) != len(sizes) + 2:
        return False
    axes = zip(pads, pads[len(sizes) :], sizes, observed[2:])
    return all(
        begin + end == 0 if size is None else seen == begin + size + end for begin, end, size, seen in axes
    )


def _described(side: Mapping[str, Any], pads: Pads) -> str:
    if "padding_mode" in side:
        return f"of mode {side['padding_mode']!r}"
    return f'"same" (here {list(pads)})' if side.get("auto_pad", "").startswith("SAME") else str(list(pads))


def _cropping_differences(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], geometry: Geometry, observed: Sequence[int] | None
) -> Iterator[Difference]:
    """A transposed conv's pads crop its output, and output padding gives some of the end back."""
    rank = geometry.rank
    sides = []
    for side in (ours, theirs):
        extra = tuple(side.get("output_padding") or (0,) * rank)
        if (pads := geometry.pads(side) or geometry.pads(side, observed and observed[2:])) is None:
            yield Difference("the output shape", tuple(side["output_shape"]), "not fixed")
            return
        sides.append((pads, extra, (*pads[:rank], *(end - more for end, more in zip(pads[rank:], extra)))))
    (our_pads, our_extra, our_crop), (their_pads, their_extra, their_crop) = sides
    if our_crop != their_crop:
        if our_pads != their_pads:
            yield Difference("padding", our_pads, their_pads)
        if our_extra != their_extra:
            yield Difference("output padding", our_extra, their_extra)
