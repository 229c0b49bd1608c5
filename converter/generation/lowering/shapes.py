"""Operators that make arrays, read their shapes, or rearrange them."""

from __future__ import annotations

from typing import Any

from converter.generation.batching import (
    as_exported,
    batch_in,
    exported_shape,
    keep_apart,
    require_open,
    with_batch,
)
from converter.generation.building import emit
from converter.generation.lowering.call import Call, Numbers, Rule, Squeezed, numbers_of, type_named
from converter.generation.lowering.numbers import filling
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import shaping
from converter.generation.program import InvalidError, Shape, Type, UnsupportedError, Var, syms
from converter.generation.sizes import (
    Sym,
    as_length,
    is_at_most,
    least,
    leaves,
    opaque,
    product,
    smaller,
    unknown,
)

# Exporters write "to the end" as a huge index.
_ENDLESS = 10**9


def _shape_of(call: Call) -> Shape:
    value = call.input(0)
    return value.values.shape if isinstance(value, Numbers) else exported_shape(call.array().shape)


def _shape(call: Call) -> Numbers:
    return numbers_of(list(map(as_length, _shape_of(call)[call.get("start") : call.get("end")])), "int64")


def _is_read(size: Any) -> bool:
    """Whether it comes from the model's data, and so may be any number."""
    return any(leaf.least is None for leaf in leaves(size))


def reshaped(x: Var, shape: Any) -> Var:
    """To a shape that the file works out for one sample."""
    return shaping.reshape(x, with_batch(x.shape, tuple(shape)))


def _reshape(call: Call) -> Var:
    source, stated = call.input(0), call.numbers(1, "shape") or []
    x = source.array if isinstance(source, Squeezed) and 0 not in stated else call.array()
    before, copies = exported_shape(x.shape), not call.get("allowzero")
    if any(map(_is_read, stated)):
        keep_apart(x.shape)
        wanted = [
            opaque("x or y", size, before[at]) if _is_read(size) and copies and at < x.rank else size
            for at, size in enumerate(stated)
        ]
        wanted = [before[at] if size == 0 and copies else size for at, size in enumerate(wanted)]
        shape = tuple(size if isinstance(size, int) and size >= 0 else unknown() for size in wanted)
        return emit("reshape_to", Type(x.dtype, shape), x=x, shape=wanted)
    sizes = [before[at] if size == 0 and copies else size for at, size in enumerate(stated)]
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = as_length(product(before) // rest)
    if not syms([before, sizes]) and product(before) != product(sizes):
        raise InvalidError(f"{list(before)} cannot be reshaped to {sizes}")
    require_open(product(before), product(sizes))
    return reshaped(x, sizes)


def _flatten(call: Call) -> Var:
    shape, axis = exported_shape(call.array().shape), call.get("axis", 1)
    return reshaped(call.array(), [product(shape[:axis]), product(shape[axis:])])


def _squeeze(call: Call) -> Var | Squeezed:
    x, axes = call.array(), call.fixed(1, "axes")
    if not axes and syms(x.shape):
        return Squeezed(x)
    return shaping.squeeze(x, axes or [axis for axis, size in enumerate(x.shape) if size == 1])


def _transpose(call: Call) -> Var:
    return shaping.transpose(call.array(), call.get("perm") or range(call.array().rank)[::-1])


def _expand(call: Call) -> Var:
    x, stated = call.array(), call.numbers(1) or []
    if any(map(_is_read, stated)):
        # Each may be 1, which keeps the length.
        own = (1,) * len(stated) + x.shape
        stated = [
            n if mine == 1 or not _is_read(n) else 1 if isinstance(mine, int) else n
            for mine, n in zip(own[-len(stated) :], stated)
        ]
    own = (1,) * len(stated) + x.shape
    stated = [
        1 if batch_in(mine) and as_exported(mine) == n else n
        for mine, n in zip(own[len(own) - len(stated) :], stated)
    ]
    return shaping.broadcast(x, tuple(stated))


def _split(call: Call) -> Any:
    x, count = call.array(), len(call.op.outputs)
    axis = ar.axes_of(x, [call.get("axis", 0)])[0]
    if not (lengths := call.numbers(1, "split")):
        total: Any = as_exported(x.shape[axis])
        each = (total + count - 1) // count
        lengths = [*[each] * (count - 1), total - each * (count - 1)]
    return shaping.split(x, lengths, axis)


def _slice(call: Call) -> Var:
    x, starts, ends = call.array(), call.numbers(1, "starts") or [], call.numbers(2, "ends") or []
    axes = ar.axes_of(x, call.fixed(3, "axes") or range(len(starts)))
    ranges = {}
    for axis, start, stop, step in zip(
        axes, starts, ends, call.fixed(4, "steps") or [1] * len(starts), strict=True
    ):
        if step < 0:
            x, start, stop, step = shaping.flip(x, [axis]), -1 - start, -1 - stop, -step
            # ONNX starts from the first element at the latest.
            start = start if least(start) < 0 else smaller(start, as_exported(x.shape[axis]) - 1)
        start = None if is_at_most(start, -_ENDLESS) else start
        ranges[axis] = (start, None if is_at_most(_ENDLESS, stop) else stop, step)
    return shaping.sliced(x, ranges)


def _pad(call: Call) -> Var:
    x, stated = call.array(), call.numbers(1, "pads") or call.get("paddings")
    axes = ar.axes_of(x, call.fixed(3, "axes") or range(x.rank))
    pairs = dict(zip(axes, zip(stated[: len(axes)], stated[len(axes) :], strict=True)))
    pads = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    return shaping.pad(
        x, pads, call.choice("mode", "constant", "reflect", "edge", "wrap"), call.number(2, "value", 0)
    )


def _range(call: Call) -> Var:
    start, stop, step = map(call.required_number, range(3))
    return shaping.arange(start, stop, step, call.input(0).dtype)


def _grid(rows: Any, columns: Any, offset: Any) -> tuple[Var, Var]:
    return shaping.unsqueeze(shaping.arange(offset, rows + offset), [1]), shaping.arange(0, columns)


def _trilu(call: Call) -> Var:
    x = call.array()
    keep_apart(x.shape[-2:])
    return emit("triu" if call.get("upper", 1) else "tril", x.type, x=x, diagonal=call.number(1, default=0))


def _eye(call: Call) -> Var:
    dtype = type_named(code) if (code := call.get("dtype")) else call.array().dtype
    rows, columns = _shape_of(call)
    return ar.cast(ar.equal(*_grid(rows, columns, call.get("k", 0))), dtype)


def _depth_to_space(call: Call) -> Var:
    x, block = call.array(), call.required("blocksize")
    keep_apart(x.shape[1:])
    batch, channels, height, width = x.shape
    shape = (batch, channels // block**2, height * block, width * block)
    if call.choice("mode", "DCR", "CRD") == "CRD":
        return emit("pixel_shuffle", Type(x.dtype, shape), x=x, factor=block)
    blocks = shaping.reshape(x, [batch, block, block, shape[1], height, width])
    return shaping.reshape(shaping.transpose(blocks, [0, 3, 4, 1, 5, 2]), shape)


def _space_to_depth(call: Call) -> Var:
    x, block = call.array(), call.required("blocksize")
    keep_apart(x.shape[1:])
    batch, channels, height, width = x.shape
    blocks = shaping.reshape(x, [batch, channels, height // block, block, width // block, block])
    order = [0, 1, 3, 5, 2, 4] if call.choice("mode", "DCR", "CRD") == "CRD" else [0, 3, 5, 1, 2, 4]
    shape = [batch, channels * block**2, height // block, width // block]
    return shaping.reshape(shaping.transpose(blocks, order), shape)


def _random(call: Call) -> Var:
    shape = call.array().shape if call.inputs else tuple(call.get("shape"))
    if "Normal" in call.type:
        op, low, width = "normal", call.get("mean", 0.0), call.get("scale", 1.0)
    else:
        op, low, width = "uniform", call.get("low", 0.0), call.get("high", 1.0) - call.get("low", 0.0)
    drawn = emit(op, Type("float32", shape), shape=shape)
    return ar.cast(ar.add(ar.mul(drawn, width), low), type_named(call.get("dtype", 1)))


def _constant_of_shape(call: Call) -> Var:
    shape = call.numbers(0) or []
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise UnsupportedError("its shape is negative")
    return shaping.full(
        [as_length(size) if isinstance(size, Sym) else size for size in shape], *filling(call)
    )


RULES: dict[str, Rule] = {
    "Identity": lambda call: [call.input(0)],
    "Shape": _shape,
    "Size": lambda call: numbers_of(product(_shape_of(call)), "int64"),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda call: shaping.unsqueeze(call.array(), call.fixed(1, "axes") or []),
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": lambda call: shaping.tile(call.array(), call.numbers(1) or []),
    "Concat": lambda call: shaping.concat(call.arrays(), call.get("axis", 1)),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Trilu": _trilu,
    "EyeLike": _eye,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], _random),
}
