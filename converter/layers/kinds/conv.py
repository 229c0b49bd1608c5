"""Convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from converter.graph import MALFORMED, Op
from converter.graph.dims import vector_axis
from converter.graph.values import TRANSPARENT
from converter.layers.use import LayerUse, channel_axis, constant_operand
from converter.reader.convs import conv_attributes

_BEFORE_BIAS = TRANSPARENT | {"Squeeze", "Unsqueeze", "Transpose", "Reshape", "Slice"}


def _conv(op: Op) -> Iterator[LayerUse]:
    shape = op.input(1).weight.tensor.shape
    stated = conv_attributes(op.type, op.attributes, shape)
    is_transposed = op.type == "ConvTranspose"
    per_axis = (stated.strides, stated.dilations, stated.pads[::2], stated.output_padding)
    is_sound = (
        stated.kernel_shape == shape[2:]
        and all(len(setting) == len(shape) - 2 for setting in per_axis if setting)
        and len(stated.output_shape or shape) >= len(shape) - 2
        and min(stated.group, *stated.strides) > 0
    )
    if not is_sound or shape[0] % stated.group:
        return
    channels = shape[1] * stated.group if is_transposed else shape[0]
    found = LayerUse("conv_transpose" if is_transposed else "conv", op, op.input(0), **stated._asdict())
    found.take("weight", op.input(1)).take("bias", op.input(2), [channels])
    if op.node.op_type == "FusedConv":
        found.layer.attributes["activation"] = op.node.attributes.get("activation")
    elif not op.input(2) and (added := constant_operand(op.output, "Add", _BEFORE_BIAS)):
        add, summand, bias = added
        along_channels = channels == 1 or vector_axis(bias) == (channel_axis(summand) or 0)
        if bias.weight.tensor.size == channels and along_channels:
            found.take("bias", bias, [channels]).extend(add)
    if not is_transposed and stated.auto_pad in ("NOTSET", "VALID"):
        with suppress(*MALFORMED):
            _absorb_padding(found, op)
    yield found


def _absorb_padding(found: LayerUse, op: Op) -> None:
    """Zeros padded just before a convolution are its own padding."""
    pad = op.input(0).made_by("Pad")
    if pad is None or pad.input(3) or pad.attributes.get("mode", "constant") != "constant":
        return
    fill = pad.input(2).numbers()[0] if pad.input(2) else pad.attributes.get("value", 0)
    pads = list(pad.setting("pads", 1) or ())
    rank = len(pads) // 2
    if fill or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return
    attributes = found.layer.attributes
    attributes["pads"] = tuple(
        a + b for a, b in zip(attributes["pads"], pads[2:rank] + pads[rank + 2 :], strict=True)
    )
    attributes["auto_pad"] = "NOTSET"
    found.input = pad.input(0)


RECOGNISERS = dict.fromkeys(["Conv", "ConvTranspose"], _conv)
