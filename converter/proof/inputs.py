"""Makes valid inputs for an ONNX model, and arranges them for a port whose channels lie elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from converter.errors import ConfigError
from converter.graph.feature_maps import looks_channels_last
from converter.reader import Model, Node, ValueInfo
from converter.reader.convs import CONV_WEIGHT_INPUT
from converter.tensor import Array, Shape
from converter.text import suggestion

# Even, so that "same" padding at stride 2 is lopsided, and large enough for five halvings.
_IMAGE_SIDE = 64
_SEQUENCE_LENGTH = 8
_CHANNELS_FIRST_OPS = {
    *CONV_WEIGHT_INPUT,
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
}
_AXIS_KEEPING_OPS = {
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Relu", "Pad", "Resize", "Slice", "Concat"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}
_VALUE_KEEPING_OPS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}


def make_inputs(
    model: Model,
    seed: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
    given: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """An array for each input, in the model's order: the one `given`, or else a seeded one."""
    declared = {value.name: value for value in model.inputs}
    for name in (*(shapes or ()), *(given or ())):
        if name not in declared:
            raise ConfigError(f"{model.label}: there is no input {name!r}{suggestion(name, declared)}")
    arrays = {name: _typed(model, declared[name], array) for name, array in (given or {}).items()}
    known = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    known |= {name: array.shape for name, array in arrays.items()}
    symbols: dict[str, int] = {}
    for name, shape in known.items():
        _check_shape(model, declared[name], shape)
        symbols |= {dim: size for dim, size in zip(declared[name].shape or (), shape) if isinstance(dim, str)}
    random = np.random.default_rng(seed)
    for name, value in declared.items():
        if name not in arrays:
            shape = known[name] if name in known else _small_shape(model, value, symbols)
            arrays[name] = _typed(model, value, _values(model, value, shape, random))
    return {name: arrays[name] for name in declared}


def arrangements(model: Model, inputs: Mapping[str, Array], channels_last: bool) -> list[dict[str, Array]]:
    """The ways in which a port may want its inputs, the likeliest first."""
    moved, expected = dict(inputs), False
    for name, array in inputs.items():
        if array.ndim < 3:
            continue
        if _has_channels_first(model, name):
            moved[name], expected = np.moveaxis(array, 1, -1), expected or channels_last
        elif _has_channels_last(model, name, array.ndim):
            moved[name] = np.moveaxis(array, -1, 1)
        elif array.ndim > 3 and channels_last and not looks_channels_last(array.shape):
            moved[name], expected = np.moveaxis(array, 1, -1), True
    if all(moved[name] is array for name, array in inputs.items()):
        return [moved]
    return [moved, dict(inputs)] if expected else [dict(inputs), moved]


def leaves_sizes_open(model: Model) -> bool:
    """Whether an input has a size, other than the batch's, that must be made up."""
    return not all(_is_fixed(dim) for value in model.inputs for dim in (value.shape or ())[1:])


def _typed(model: Model, value: ValueInfo, array: Any) -> Array:
    if value.kind != "tensor" or value.dtype is None or value.dtype.is_string:
        raise ConfigError(f"{model.label}: input {value.name!r} is {value.type}, not a tensor of numbers")
    found = np.asarray(array)
    if found.dtype.kind in "OSU" or (found.dtype.kind == "f" and not value.dtype.is_float):
        raise ConfigError(f"{model.label}: input {value.name!r} is {value.type}, but got {found.dtype}")
    return np.asarray(found, value.dtype.numpy(), order="C")


def _check_shape(model: Model, value: ValueInfo, shape: Shape) -> None:
    dims = shape if value.shape is None else value.shape
    if len(dims) != len(shape) or any(n < 0 or (_is_fixed(dim) and dim != n) for dim, n in zip(dims, shape)):
        hint = "; use ONNX's axis order, whatever your model's" if len(shape) > 2 else ""
        raise ConfigError(
            f"{model.label}: input {value.name!r} is {value.type}, but got shape {list(shape)}{hint}"
        )


def _is_fixed(dim: int | str | None) -> bool:
    return isinstance(dim, int) and dim >= 0


def _small_shape(model: Model, value: ValueInfo, symbols: dict[str, int]) -> Shape:
    if value.shape is None:
        raise ConfigError(f"{model.label}: input {value.name!r} declares no shape; give one with --shape")
    rank = len(value.shape)
    if _has_channels_first(model, value.name):
        usual = [1, 3, *[_IMAGE_SIDE] * rank]
    elif _has_channels_last(model, value.name, rank):
        usual = [1, *[_IMAGE_SIDE] * (rank - 2), 3]
    else:
        usual = [1, *[_IMAGE_SIDE if rank > 3 else _SEQUENCE_LENGTH] * rank]
    shape = []
    for dim, size in zip(value.shape, usual):
        if isinstance(dim, str) and dim != "?":
            shape.append(symbols.setdefault(dim, size))
        else:
            shape.append(dim if isinstance(dim, int) and dim >= 0 else size)
    return tuple(shape)


def _values(model: Model, value: ValueInfo, shape: Shape, random: np.random.Generator) -> Any:
    name = value.name.lower()
    if rows := _rows_indexed(model, value.name):
        return random.integers(min(rows), size=shape)
    if "mask" in name or value.dtype == "bool":
        # Nothing is masked: ports legitimately differ in what they leave at masked positions.
        return np.full(shape, "pad" not in name)
    if value.dtype == "uint8":
        return random.integers(256, size=shape)
    if value.dtype and value.dtype.is_integer:
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        # Data must vary, or a port that ignores it would pass. Zeros and ones are valid nearly everywhere.
        is_setting = len(shape) < 2 or shape[-1] == 1 or "len" in name
        return np.ones(shape, np.int64) if is_setting else random.integers(2, size=shape)
    return random.standard_normal(shape, np.float32)


def _readers(model: Model, name: str, through: set[str]) -> Iterator[tuple[Node, str]]:
    """Each node that reads the value, directly or after operators in `through`, with the name it reads."""
    waiting, seen = [name], {name}
    while waiting:
        value = waiting.pop()
        for node in model.graph.consumers(value):
            yield node, value
            if node.op_type in through and node.outputs and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                waiting.append(node.outputs[0])


def _rows_indexed(model: Model, name: str) -> list[int]:
    """The lengths of the stored tables that an input indexes."""
    rows = []
    for node, value in _readers(model, name, _VALUE_KEEPING_OPS):
        if node.op_type in ("Gather", "GatherBlockQuantized") and node.inputs[1:2] == [value]:
            source = node.inputs[0]
            while (
                (maker := model.graph.producer(source))
                and maker.inputs
                and maker.op_type in _AXIS_KEEPING_OPS
            ):
                source = maker.inputs[0]
            table = model.graph.initializers.get(source) or model.graph.constants.get(source)
            if table and table.shape:
                rows.append(table.shape[node.attributes.get("axis", 0)])
    return rows


def _has_channels_first(model: Model, name: str) -> bool:
    return any(
        node.op_type in _CHANNELS_FIRST_OPS and node.inputs[0] == value
        for node, value in _readers(model, name, _AXIS_KEEPING_OPS)
    )


def _has_channels_last(model: Model, name: str, rank: int) -> bool:
    return any(
        node.op_type == "Transpose"
        and node.attributes.get("perm") == (0, rank - 1, *range(1, rank - 1))
        and _has_channels_first(model, node.outputs[0])
        for node, _ in _readers(model, name, _AXIS_KEEPING_OPS)
    )
