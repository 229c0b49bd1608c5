"""Convolutions, pools, patches and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from converter.generation.batching import as_exported, batch_in, keep_apart
from converter.generation.lowering.call import Call, Rule, short
from converter.generation.lowering.numbers import floor
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import lookups, maps, shaping
from converter.generation.primitives.maps import Sampling, Window
from converter.generation.program import InvalidError, UnsupportedError, Var, syms
from converter.generation.sizes import Sym, larger, product

_COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)

_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _stated_window(call: Call, kernel: Sequence[Any], x: Var | None = None) -> Window:
    if syms(kernel):
        raise UnsupportedError("its kernel has no fixed size")
    rank = len(kernel)
    pads = call.get("pads") or (0,) * 2 * rank
    pads = pads if call.get("auto_pad", "NOTSET") in ("NOTSET", "") else (0,) * 2 * rank
    strides, dilations = (tuple(call.get(name) or (1,) * rank) for name in ("strides", "dilations"))
    window = Window(tuple(kernel), strides, tuple(zip(pads[:rank], pads[rank:], strict=True)), dilations)
    window.check(x or call.array())
    return window


def _halves(total: Any, more_behind: bool) -> tuple[Any, Any]:
    half = total // 2
    return (half, total - half) if more_behind else (total - half, half)


def _window(call: Call, kernel: Sequence[Any]) -> Window:
    window, automatic = _stated_window(call, kernel), call.get("auto_pad", "")
    if not automatic.startswith("SAME"):
        return window
    totals = (
        larger(((size + stride - 1) // stride - 1) * stride + reach - size, 0)
        for size, stride, reach in zip(call.array().shape[2:], window.strides, window.reaches)
    )
    return window._replace(pads=tuple(_halves(total, automatic == "SAME_UPPER") for total in totals))


def _conv(call: Call) -> Var:
    weight = call.array(1)
    return maps.conv(
        call.array(), weight, call.optional(2), _window(call, weight.shape[2:]), call.get("group", 1)
    )


def _conv_transpose(call: Call) -> Var:
    x, weight, automatic = call.array(), call.array(1), call.get("auto_pad", "")
    window, pads = _stated_window(call, weight.shape[2:]), []
    extras, wanted = call.get("output_padding") or (0,) * (x.rank - 2), call.get("output_shape")
    for axis, (size, stride, reach) in enumerate(zip(x.shape[2:], window.strides, window.reaches)):
        before, after = window.pads[axis]
        if wanted or automatic.startswith("SAME"):
            length = wanted[axis - x.rank + 2] if wanted else size * stride
            total = (size - 1) * stride + reach + extras[axis] - length
            before, after = _halves(larger(total, 0), automatic == "SAME_UPPER")
            # A stated shape may be longer than the kernel reaches.
            after = total - before if wanted else after
        pads.append((before, after - extras[axis]))
    return maps.conv_transpose(
        x, weight, call.optional(2), window._replace(pads=tuple(pads)), call.get("group", 1)
    )


def _rounding_up(x: Var, window: Window) -> list[Any]:
    """What ceil_mode adds behind the pads. A window that would start there, or in the pad, is dropped."""
    extras = []
    for size, (before, after), reach, stride in zip(x.shape[2:], window.pads, window.reaches, window.strides):
        most = min(stride - 1, reach - 1 - after) if isinstance(after, int) else 0
        needed = (reach - size - before - after) % stride if isinstance(size + before + after, int) else most
        extras.append(needed if 0 < needed <= most else 0)
    return extras


def _pool(call: Call) -> Var:
    if call.needs(1):
        raise UnsupportedError("the indices of its maxima cannot be written")
    x, window = call.array(), _window(call, call.required("kernel_shape"))
    extra = (
        _rounding_up(x, window)
        if call.get("ceil_mode") and call.get("auto_pad", "NOTSET") == "NOTSET"
        else ()
    )
    if call.type == "MaxPool":
        return ar.cast(
            maps.pool("max_pool", x if x.is_float else ar.cast(x, "float32"), window, extra), x.dtype
        )
    if call.type == "AveragePool":
        if any(extra) and call.get("count_include_pad") and set(window.dilations) != {1}:
            raise UnsupportedError("runtimes differ on what a dilated window past the end counts")
        return maps.pool("avg_pool", x, window, extra, bool(call.get("count_include_pad")))
    order, padded = call.get("p", 2), tuple((a, b + more) for (a, b), more in zip(window.pads, extra))
    mean = maps.pool("avg_pool", ar.power(ar.absolute(x), order), window._replace(pads=padded or window.pads))
    return ar.power(ar.mul(mean, product(window.kernel)), 1 / order)


def _col2im(call: Call) -> Var:
    """Adds each column's patch onto an image of zeros, which is padded until the end."""
    columns, sizes, kernel = call.array(), call.numbers(1), call.numbers(2)
    if columns.rank != 3 or not sizes or not kernel:
        raise InvalidError("it needs columns of 3 dimensions, an image shape and a block shape")
    keep_apart(columns.shape[1:])
    leading = columns.shape[0], columns.shape[1] // product(kernel)
    image = shaping.full((*leading, *sizes), 0, columns.dtype)
    window, rank = _stated_window(call, kernel, image), len(kernel)
    grid = (*kernel, *window.positions(image))
    counts = product(columns.shape[1:]), leading[1] * product(grid)
    if not syms(counts) and counts[0] != counts[1]:
        raise InvalidError("its columns do not fit its image and block shapes")
    patches = shaping.reshape(columns, [*leading, *grid])
    places = [
        ar.add(ar.mul(lookups.positions(grid, axis), gap), ar.mul(lookups.positions(grid, rank + axis), step))
        for axis, (gap, step) in enumerate(zip(window.dilations, window.strides))
    ]
    padded = [size + sum(pair) for size, pair in zip(sizes, window.pads)]
    updates = shaping.transpose(patches, [*range(2, patches.rank), 0, 1])
    total = lookups.scatter(shaping.full((*padded, *leading), 0, columns.dtype), places, updates, adds=True)
    cuts = [(-before, -after) for before, after in window.pads]
    return shaping.pad(shaping.transpose(total, [rank, rank + 1, *range(rank)]), [(0, 0), (0, 0), *cuts])


def _resize(call: Call) -> Var:
    x, is_old = call.array(), call.op.opset < 11 or call.type == "Upsample"
    axes = ar.axes_of(x, call.get("axes") or range(x.rank))
    factors = call.numbers(1, "scales") if is_old else call.numbers(2)
    factors = (
        factors
        or (is_old and [1.0, 1.0, call.get("height_scale", 1.0), call.get("width_scale", 1.0)])
        or None
    )
    shape, scales = list(x.shape), None
    if factors:
        scales = [dict(zip(axes, factors)).get(axis, 1.0) for axis in range(x.rank)]
        shape = [size if scale == 1 else _scaled(size, scale) for size, scale in zip(shape, scales)]
    if call.get("keep_aspect_ratio_policy", "stretch") != "stretch" and not factors:
        raise UnsupportedError("keeping the aspect ratio cannot be written")
    for axis, size in zip(axes, () if factors else call.numbers(3) or ()):
        shape[axis] = shape[axis] if batch_in(shape[axis]) and as_exported(shape[axis]) == size else size
    mode = call.get("mode", "nearest").lower().removeprefix("bi").removeprefix("tri")
    coordinates = "asymmetric" if is_old else call.get("coordinate_transformation_mode", "half_pixel")
    shrinks = is_old and not syms(factors) and min(factors or [1]) < 1
    rounding = ("ceil" if shrinks else "floor") if is_old else call.choice("nearest_mode", *_ROUNDINGS)
    if coordinates not in _COORDINATES or mode not in ("nearest", "linear", "cubic"):
        raise UnsupportedError(f"the mode {mode!r} with {coordinates!r} coordinates cannot be written")
    if call.get("antialias"):
        raise UnsupportedError("antialiasing cannot be written")
    sampling = Sampling(
        mode, coordinates, rounding, call.get("cubic_coeff_a", -0.75), bool(call.get("exclude_outside"))
    )
    return maps.resize(x, tuple(shape), scales, sampling)


def _scaled(size: Any, scale: Any) -> Any:
    exact = size * scale
    return floor(exact if isinstance(exact, Sym) else short(exact))


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Col2Im": _col2im,
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
}
