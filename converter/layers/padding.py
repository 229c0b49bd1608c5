"""A convolution's padding as plain numbers: all begins, then all ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from converter.layers.layer import Layer
from converter.tensor import Shape

SAME: Mapping[str, Any] = {"auto_pad": "SAME_UPPER"}


def extents(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations)]


class Geometry:
    """What a layer's padding depends on. `sizes` has None where the graph leaves the input's size open."""

    def __init__(self, layer: Layer) -> None:
        kernel = layer.tensors["weight"].tensor.shape[2:]
        self.rank = len(kernel)
        self.is_transposed = layer.kind == "conv_transpose"
        self.strides: Shape = tuple(layer.attributes.get("strides") or (1,) * self.rank)
        self.extents = extents(kernel, layer.attributes.get("dilations") or (1,) * self.rank)
        declared = layer.input_shape[2:] if layer.input_shape else ()
        self.sizes = declared if len(declared) == self.rank else (None,) * self.rank

    def pads(self, stated: Mapping[str, Any], sizes: Sequence[int | None] | None = None) -> Shape | None:
        """What these attributes mean for this layer; None if that depends on a size that is open."""
        mode, output = stated.get("auto_pad", ""), stated.get("output_shape")
        if not (output or mode.startswith("SAME")):
            pads = None if mode == "VALID" else stated.get("pads")
            return tuple(pads or (0,) * 2 * self.rank)
        extra = stated.get("output_padding") or (0,) * self.rank
        totals = []
        for axis, (size, stride, extent) in enumerate(zip(sizes or self.sizes, self.strides, self.extents)):
            if size is None and (output or (not self.is_transposed and stride > 1 and extent > 1)):
                return None
            if not self.is_transposed:
                totals.append(max(extent - ((size or 0) % stride or stride), 0))
            elif output and size:
                totals.append(stride * (size - 1) + extra[axis] + extent - output[axis - self.rank])
            else:
                totals.append(max(extra[axis] + extent - stride, 0))
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return (*smaller, *larger) if mode == "SAME_UPPER" else (*larger, *smaller)
