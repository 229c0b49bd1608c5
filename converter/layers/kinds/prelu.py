"""PRelu."""

from __future__ import annotations

from collections.abc import Iterator

from converter.layers.flow import Op
from converter.layers.kinds.found import Found, channel_axis, vector_axis


def _prelu(op: Op) -> Iterator[Found]:
    """The slope becomes one value for each channel, or stays a whole map with its channels first."""
    data, slope = op.input(0), op.input(1)
    shape = slope.weight.tensor.shape
    rank = data.rank or len(shape) + (shape[:1] != (1,) or len(shape) < 2)
    axis = vector_axis(op, slope)
    # Until opset 7, a vector meant the channels, wherever they were.
    is_legacy = op.opset < 7 or (data.shape or ())[1:2] == shape != (data.shape or ())[-1:]
    on_channels = axis is not None and (channel_axis(data) in (None, axis) or is_legacy)
    found = Found("prelu", op, data, input_rank=rank)
    yield found.take(
        "weight",
        slope,
        [-1] if on_channels or max(shape, default=1) == 1 else ((1,) * rank + shape)[1 - rank :],
    )


RECOGNISERS = {"PRelu": _prelu}
