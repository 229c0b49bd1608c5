"""PRelu."""

from __future__ import annotations

from collections.abc import Iterator

from converter.graph import Op
from converter.graph.dims import vector_axis
from converter.layers.use import LayerUse, channel_axis


def _prelu(op: Op) -> Iterator[LayerUse]:
    """The slope becomes one value for each channel, or stays a whole map with its channels first."""
    data, slope = op.input(0), op.input(1)
    shape = slope.weight.tensor.shape
    has_batch_axis = len(shape) > 1 and shape[0] == 1
    rank = data.rank or (len(shape) if has_batch_axis else len(shape) + 1)
    axis = vector_axis(slope)
    on_channels = axis is not None and channel_axis(data) in (None, axis)
    found = LayerUse("prelu", op, data, input_rank=rank)
    if on_channels or max(shape, default=1) == 1:
        yield found.take("weight", slope, [-1])
    else:
        without_batch = ((1,) * rank + shape)[1 - rank :]
        yield found.take("weight", slope, without_batch)


RECOGNISERS = {"PRelu": _prelu}
