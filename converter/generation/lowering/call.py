"""What a rule sees of an operation: its attributes, and its inputs in the form that the rule asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from converter.generation.building import constant
from converter.generation.primitives import shaping
from converter.generation.primitives.control import item
from converter.generation.program import InvalidError, UnsupportedError, Var, syms
from converter.generation.sizes import product
from converter.graph import Op
from converter.reader.tensors import ONNX_DTYPES
from converter.tensor import Array, DType, steps

# Up to here, integers are followed as numbers; and up to there, they are spelled out in the source.
MOST_NUMBERS, _MOST_SPELLED = 64, 8
_USUAL_TYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

# These repeat what shapes say, or concern only precision, training or types that are refused anyway.
_WITHOUT_EFFECT = {
    *(
        "kernel_shape",
        "hidden_size",
        "num_outputs",
        "output_sequence",
        "consumed_inputs",
        "broadcast",
        "spatial",
    ),
    *("stash_type", "softmax_precision", "precision", "saturate", "round_mode", "storage_order", "sorted"),
    *("is_test", "ratio", "seed", "extrapolation_value"),
}


class Numbers(NamedTuple):
    """A few values that are constant or follow from shapes. `values` holds Python numbers and Syms."""

    values: Array
    dtype: str

    @property
    def rank(self) -> int:
        return self.values.ndim

    @property
    def flat(self) -> list[Any]:
        return list(self.values.flat)


class Squeezed(NamedTuple):
    """An array that has lost every axis of length 1, where only a run tells which those are."""

    array: Var


def numbers_of(values: Any, dtype: str, shape: Sequence[int] | None = None) -> Numbers:
    array = np.array(values, object)
    return Numbers(array if shape is None else array.reshape(shape), dtype)


def listed(array: Array) -> Any:
    """Python's numbers, with float32's shortest digits."""
    if array.dtype.kind != "f" or array.dtype == np.float64:
        return array.tolist()
    return (
        np.array([float(str(each)) for each in array.astype(np.float32).flat]).reshape(array.shape).tolist()
    )


def short(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def computed_type(dtype: DType) -> str:
    """Half precision is computed as float32."""
    if dtype.name in ("float16", "bfloat16", "float32"):
        return "float32"
    if dtype.name not in (*_USUAL_TYPES, "float64"):
        raise UnsupportedError(f"values of type {dtype} cannot be written")
    return dtype.name


def type_named(code: int) -> str:
    return computed_type(ONNX_DTYPES[code])


def as_array(value: Any) -> Var:
    if isinstance(value, Squeezed):
        return shaping.reshape(value.array, [size for size in value.array.shape if size != 1])
    if isinstance(value, Var) and value.kind == "array":
        return value
    if not isinstance(value, Numbers):
        raise UnsupportedError("it takes a sequence, which cannot be written here")
    flat, shape = value.flat, value.values.shape
    if len(set(flat)) <= 1:
        return shaping.full(shape, flat[0] if flat else 0, value.dtype)
    if len(flat) > 2 and not syms(flat) and "int" in value.dtype and len(gaps := set(np.diff(flat))) == 1:
        (gap,) = map(int, gaps)
        return shaping.reshape(shaping.arange(flat[0], flat[-1] + gap, gap, value.dtype), shape)
    if len(flat) <= _MOST_SPELLED or syms(flat):
        return shaping.reshape(shaping.array(flat, (len(flat),), value.dtype), shape)
    return constant(steps.from_array(value.values.astype(value.dtype)))


def as_numbers(value: Any) -> list[Any]:
    """The elements of a small array. Those of a computed one are read as the model runs."""
    if isinstance(value, Numbers):
        return value.flat
    x = as_array(value)
    if x.constant:
        return list(listed(x.constant.tensor.numpy().ravel()))
    if not isinstance(size := product(x.shape), int) or size > MOST_NUMBERS:
        raise UnsupportedError("a list of settings has no fixed length")
    if x.op == "full":
        return [x["value"]] * size
    if x.op == "concat" and x.rank == 1 and isinstance(x["xs"], tuple):
        return [number for part in x["xs"] for number in as_numbers(part)]
    flat = shaping.reshape(x, [size])
    return [item(shaping.select(flat, 0, at)) for at in range(size)]


class Call:
    def __init__(self, op: Op, inputs: Sequence[Any]) -> None:
        self.op, self.type, self.inputs = op, op.type, inputs
        self._asked: set[str] = set()

    def require_all_understood(self) -> None:
        """An attribute that the rule never read may be from a later opset, and change the result."""
        if unread := self.op.attributes.keys() - self._asked - _WITHOUT_EFFECT:
            raise UnsupportedError(f"its attribute {min(unread)!r} cannot be written")

    def get(self, attribute: str, default: Any = None) -> Any:
        self._asked.add(attribute)
        value = self.op.attributes.get(attribute, default)
        return short(value) if isinstance(value, float) else value

    def required(self, attribute: str) -> Any:
        if (value := self.get(attribute)) is None:
            raise InvalidError(f"its attribute {attribute!r} is missing")
        return value

    def choice(self, attribute: str, *choices: str) -> str:
        """The first is the default."""
        if (value := self.get(attribute, choices[0])) not in choices:
            raise UnsupportedError(f"its {attribute} {value!r} cannot be written")
        return str(value)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def array(self, position: int = 0) -> Var:
        if self.input(position) is None:
            raise InvalidError(f"input {position} is missing")
        return as_array(self.input(position))

    def optional(self, position: int) -> Var | None:
        return None if self.input(position) is None else self.array(position)

    def arrays(self) -> list[Var]:
        return [as_array(value) for value in self.inputs if value is not None]

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """A list that older opsets give as an attribute."""
        stated = self.get(attribute)
        if self.input(position) is not None:
            return as_numbers(self.input(position))
        return None if stated is None else list(stated) if isinstance(stated, tuple | list) else [stated]

    def number(self, position: int, attribute: str = "", default: Any = None) -> Any:
        return (self.numbers(position, attribute) or [default])[0]

    def required_number(self, position: int, attribute: str = "") -> Any:
        if (found := self.number(position, attribute)) is None:
            raise InvalidError(f"input {position} holds no number")
        return found

    def fixed(self, position: int, attribute: str) -> list[Any] | None:
        """Numbers that the source must spell out."""
        found = self.numbers(position, attribute)
        if syms(found):
            raise UnsupportedError(f"its {attribute} are known only as the model runs")
        return found

    def needs(self, position: int) -> bool:
        return any(value.consumers or value.is_output for value in self.op.outputs[position : position + 1])


Rule: TypeAlias = Callable[[Call], Any]
