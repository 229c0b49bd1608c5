"""The numbers that stock layers are made with, under the names that a block's arguments get."""

from __future__ import annotations

from typing import Any

from converter.generation.primitives.maps import Window, are_whole
from converter.generation.program import Node
from converter.generation.tables import compact
from converter.layers import Layer
from converter.layers.layer import RECURRENT


def window_settings(window: Window) -> dict[str, Any]:
    return {
        "kernel_size": compact(window.kernel),
        "stride": compact(window.strides),
        "dilation": compact(window.dilations),
    }


def conv_settings(layer: Layer) -> dict[str, Any]:
    window, groups = layer.attributes["window"], layer.attributes["group"]
    first, second = layer.tensors["weight"].tensor.shape[:2]
    return {
        "in_channels": second * groups if layer.kind == "conv" else first,
        "out_channels": layer.output_channels,
        **window_settings(window),
        "groups": groups,
        "bias": "bias" in layer.tensors,
    }


def even_padding(window: Window) -> Any:
    return compact([before for before, _ in window.pads])


def transposed_padding(window: Window) -> dict[str, Any] | None:
    """As an even cut and an extension behind, if it is one."""
    extensions = [before - after for before, after in window.pads]
    if not all(
        before >= 0 and 0 <= more < stride
        for (before, _), more, stride in zip(window.pads, extensions, window.strides)
    ):
        return None
    return {"padding": even_padding(window), "output_padding": compact(extensions)}


def features(layer: Layer) -> dict[str, Any]:
    """For every kind but the convs."""
    stated = {
        "bias": "bias" in layer.tensors,
        **{name: layer.attributes.get(name) for name in ("epsilon", "groups")},
    }
    if layer.kind in RECURRENT:
        widths = {
            "in_features": layer.tensors["input"].tensor.shape[2],
            "hidden_size": layer.tensors["hidden"].tensor.shape[2],
        }
        return stated | widths | {"activation": layer.attributes["activations"][0].lower()}
    shape = layer.tensors["weight"].tensor.shape
    widths = dict.fromkeys(["channels", "features", "in_features"], shape[-1])
    return stated | widths | dict.fromkeys(["out_features", "count"], shape[0])


def is_bilinear(resize: Node) -> bool:
    """Whether it interpolates linearly between the centres of pixels, as image libraries do."""
    is_centred = resize["coordinates"] == "half_pixel" or (
        resize["coordinates"] == "pytorch_half_pixel" and 1 not in resize["shape"][2:]
    )
    return bool(
        resize["is_spatial"]
        and resize["mode"] == "linear"
        and is_centred
        and are_whole(resize["scales"] or ())
        and resize["x"].is_float
    )
