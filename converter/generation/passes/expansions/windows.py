"""Convolutions and pools, for a framework whose own cannot pad or dilate as ONNX's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

from converter.generation import sizes
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import maps, shaping
from converter.generation.primitives.maps import Window, window_of
from converter.generation.program import UnsupportedError, Var

_MOST_OFFSETS = 1024


def _padded(x: Var, pads: Sequence[tuple[Any, Any]], value: float = 0) -> Var:
    return shaping.pad(x, [(0, 0), (0, 0), *pads], value=value)


def _conv(x: Var, weight: Var, bias: Var | None, groups: int, **stated: Any) -> Var:
    window = window_of(stated)
    if bias is not None:
        return ar.add(
            maps.conv(x, weight, None, window, groups),
            shaping.reshape(bias, [*bias.shape, *[1] * (x.rank - 2)]),
        )
    if window.is_padded:
        return maps.conv(_padded(x, window.pads), weight, None, window.unpadded(), groups)
    if groups == 1:
        raise UnsupportedError(f"a {x.rank - 2}-D convolution cannot be written")
    parts = (
        shaping.split(each, [each.shape[axis] // groups] * groups, axis)
        for each, axis in ((x, 1), (weight, 0))
    )
    return shaping.concat([maps.conv(part, kernel, None, window, 1) for part, kernel in zip(*parts)], 1)


def _conv_transpose(x: Var, weight: Var, bias: Var | None, groups: int, **stated: Any) -> Var:
    """A plain convolution, over the input with zeros between its elements."""
    window, pads = window_of(stated), []
    for axis, (stride, reach, (before, after)) in enumerate(
        zip(window.strides, window.reaches, window.pads), 2
    ):
        gaps = [(0, stride - 1) if at == axis + 1 else (0, 0) for at in range(x.rank + 1)]
        spaced = shaping.pad(shaping.unsqueeze(x, [axis + 1]), gaps)
        x = shaping.reshape(spaced, shaping.changed(x.shape, axis, x.shape[axis] * stride))
        pads.append((reach - 1 - before, reach - stride - after))
    inputs, outputs, *kernel = weight.shape
    grouped = shaping.reshape(
        shaping.flip(weight, range(2, x.rank)), [groups, inputs // groups, outputs, *kernel]
    )
    swapped = shaping.reshape(shaping.move_axis(grouped, 2, 1), [groups * outputs, inputs // groups, *kernel])
    plain = window.unpadded()._replace(strides=(1,) * len(kernel))
    return maps.conv(_padded(x, pads), swapped, bias, plain, groups)


def _pool(op: str, x: Var, extra: Sequence[Any], counts_pads: bool, **stated: Any) -> Var:
    window = window_of(stated)
    if not window.is_padded and not extra:
        return _by_offsets(op, x, window)
    pads = [(before, after + more) for (before, after), more in zip(window.pads, extra)] or window.pads
    if op == "max_pool":
        return maps.pool(op, _padded(x, pads, float("-inf")), window.unpadded())
    mean = maps.pool(op, _padded(x, pads), window.unpadded())
    if counts_pads and not extra:
        return mean
    counted = shaping.full((1, 1, *x.shape[2:]), 1.0, x.dtype)
    counted = _padded(counted, window.pads, 1.0 if counts_pads else 0)
    counted = _padded(counted, [(0, more) for more in extra]) if extra else counted
    return ar.div(mean, maps.pool(op, counted, window.unpadded()))


def _by_offsets(op: str, x: Var, window: Window) -> Var:
    if (count := sizes.product(window.kernel)) > _MOST_OFFSETS:  # type: ignore[operator]
        raise UnsupportedError(f"a dilated pool over {count} elements cannot be written")
    lengths, parts = window.positions(x), []
    for offsets in product(*map(range, window.kernel)):
        spans = zip(offsets, window.dilations, window.strides, lengths)
        ranges = [
            (at * gap, at * gap + (length - 1) * stride + 1, stride) for at, gap, stride, length in spans
        ]
        parts.append(shaping.sliced(x, dict(enumerate(ranges, 2))))
    return reduce(ar.maximum, parts) if op == "max_pool" else ar.div(reduce(ar.add, parts), count)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": partial(_pool, "max_pool"),
    "avg_pool": partial(_pool, "avg_pool"),
}
