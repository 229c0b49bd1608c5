"""A convolution's padding as plain numbers: all begins, then all ends."""

from __future__ import annotations

from converter.layers.layer import Layer
from converter.tensor import Shape


def explicit_pads(layer: Layer) -> Shape | None:
    """None if the padding depends on an input size that the graph leaves open."""
    stated = layer.attributes
    if stated["output_shape"] or stated["auto_pad"].startswith("SAME"):
        return same_pads(layer, upper=stated["auto_pad"] == "SAME_UPPER", output=stated["output_shape"])
    return tuple(0 if stated["auto_pad"] == "VALID" else amount for amount in stated["pads"])


def same_pads(layer: Layer, upper: bool = True, output: Shape | None = None) -> Shape | None:
    """The padding that "same" means for this layer. An odd unit goes last if `upper`."""
    stated = layer.attributes
    rank = len(stated["kernel_shape"])
    sizes = (
        layer.input_shape[2:] if layer.input_shape and len(layer.input_shape) == rank + 2 else [None] * rank
    )
    totals = []
    for axis, (size, kernel, stride, dilation) in enumerate(
        zip(sizes, stated["kernel_shape"], stated["strides"], stated["dilations"])
    ):
        reach = (kernel - 1) * dilation + 1
        if size is None and (output or (layer.kind == "conv" and stride > 1 and reach > 1)):
            return None
        if layer.kind == "conv":
            totals.append(max(reach - ((size or 0) % stride or stride), 0))
        else:
            wanted = output[axis - rank] if output else (size or 1) * stride
            totals.append(
                max(stride * ((size or 1) - 1) + stated["output_padding"][axis] + reach - wanted, 0)
            )
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*smaller, *larger) if upper else (*larger, *smaller)
