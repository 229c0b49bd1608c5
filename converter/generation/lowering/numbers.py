"""Shape arithmetic: operations on a few numbers are worked out here, and leave no array behind."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from converter.generation import sizes
from converter.generation.lowering.call import (
    MOST_NUMBERS,
    Call,
    Numbers,
    computed_type,
    listed,
    short,
    type_named,
)
from converter.generation.program import syms
from converter.generation.sizes import Sym, is_at_most, is_whole, least, opaque


def worked_out(call: Call) -> Numbers | None:
    """None unless every input is a few numbers, and so is the result."""
    given = [value for value in call.inputs if value is not None]
    if not given or not all(isinstance(value, Numbers) for value in given) or len(call.op.outputs) > 1:
        return None
    dtype = given[-1 if call.type in ("Where", "CastLike") else 0].dtype
    arrays = [value.values for value in given]
    if call.type in ("Cast", "CastLike"):
        dtype = type_named(call.get("to")) if call.type == "Cast" else dtype
        result = _each(lambda x: _cast(x, given[0].dtype, dtype), arrays[:1])
    elif call.type in _ELEMENTWISE:
        function = _divide if call.type == "Div" and "float" in dtype else _ELEMENTWISE[call.type]
        if call.get("fmod") or np.broadcast(*arrays).size > MOST_NUMBERS:
            return None
        try:
            result = _each(function, arrays)
        except (ArithmeticError, ValueError):  # The arrays' own rules then apply.
            return None
        dtype = "bool" if call.type in _TESTS else dtype
    elif call.type in _MOVING and not syms([value.flat for value in given[_DATA.get(call.type, 1) :]]):
        if (result := _MOVING[call.type](call, arrays[0] if arrays else None)) is None:
            return None
        dtype = filling(call)[1] if call.type == "ConstantOfShape" else dtype
    else:
        return None
    return Numbers(_each(lambda x: _stored(x, dtype), [np.array(result, object)]), dtype)


def _each(function: Callable[..., Any], arrays: list[Any]) -> Any:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _stored(x: Any, dtype: str) -> Any:
    if isinstance(x, Sym):
        return x
    if "float" in dtype:
        return short(x) if dtype == "float32" else float(x)
    return bool(x) if dtype == "bool" else int(np.array(int(x) % 2**64, np.uint64).astype(dtype))


def _cast(x: Any, source: str, target: str) -> Any:
    if not isinstance(x, Sym):
        return x if math.isfinite(x) or "int" not in target else 0
    if target == "bool":
        return x if source == "bool" else opaque("x != y", x, 0, least=0)
    if "float" in target or is_whole(x):
        return x
    return (
        _truncated(*ratio)
        if (ratio := _ratio(x))
        else opaque("int(x)", x, least=0 if least(x) >= 0 else None)
    )


def _ratio(x: Sym) -> tuple[Any, ...] | None:
    """The whole numbers of which it is the quotient."""
    atom = x.atom
    if atom and atom.formula == "x / y" and all(map(is_whole, atom.operands)):
        return tuple(each if isinstance(each, Sym) else int(each) for each in atom.operands)
    if atom and atom.formula == "x * y" and isinstance(factor := atom.operands[1], float):
        top, bottom = factor.as_integer_ratio()
        return (atom.operands[0] * top, bottom) if bottom <= 1024 and is_whole(atom.operands[0]) else None
    return None


def _divide(x: Any, y: Any) -> Any:
    if not syms([x, y]):
        return x / y
    return opaque("x / y", x, y, least=0 if least(x) >= 0 <= least(y) else None, is_whole=False)


def _truncated(x: Any, y: Any) -> Any:
    if not syms([x, y]):
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
    if least(x) >= 0 <= least(y) or sizes.exact_quotient(x, y) is not None:
        return x // y
    return opaque("int(x / y)", x, y)


def floor(x: Any) -> Any:
    if not isinstance(x, Sym):
        return math.floor(x)
    return x if is_whole(x) else operator.floordiv(*ratio) if (ratio := _ratio(x)) else x // 1


def _ceil(x: Any) -> Any:
    if isinstance(x, Sym) and (ratio := _ratio(x)) and least(ratio[1]) >= 0:
        return (ratio[0] + ratio[1] - 1) // ratio[1]
    return -floor(-x)


def _power(x: Any, y: Any) -> Any:
    return opaque("x**y", x, y, is_whole=False) if syms([x, y]) else math.pow(x, y)


def _mod(x: Any, y: Any) -> Any:
    if not syms([x, y]):
        return x % y
    return (
        0
        if sizes.exact_quotient(x, y) is not None
        else opaque("x % y", x, y, least=0 if least(y) >= 0 else None)
    )


def _test(sign: str, holds: Callable[[Any, Any], bool], fails: Callable[[Any, Any], bool]) -> Any:
    def test(x: Any, y: Any) -> Any:
        if holds(x, y) or fails(x, y):
            return holds(x, y)
        return opaque(f"x {sign} y" if isinstance(x, Sym) else f"y {sign.replace('<', '>')} x", x, y, least=0)

    return test


def _is_less(x: Any, y: Any) -> bool:
    return bool(least(y) > x if not isinstance(x, Sym) else least(y - x) > 0)


def _is_equal(x: Any, y: Any) -> bool:
    return bool(x == y)


def _never_at_most(x: Any, y: Any) -> bool:
    return _is_less(y, x) or not syms([x, y])


_less = _test("<", _is_less, lambda x, y: not syms([x, y]) or is_at_most(y, x))
_at_most = _test("<=", lambda x, y: is_at_most(x, y) if syms([x, y]) else x <= y, _never_at_most)


def _choose(condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Sym) or x == y:
        return x if condition else y
    bound = min(least(x), least(y))
    whole = is_whole(x) and is_whole(y)
    return opaque(
        "y if x else z", condition, x, y, least=bound if bound > -math.inf else None, is_whole=whole
    )


def _logical(formula: str, settled: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(x: Any, y: Any) -> Any:
        if isinstance(x, Sym) and isinstance(y, Sym):
            return opaque(formula, x, y, least=0)
        return settled(y, x) if isinstance(x, Sym) else settled(x, y)

    return apply


_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": _test("==", _is_equal, lambda x, y: _is_less(x, y) or _never_at_most(x, y)),
    "Less": _less,
    "Greater": lambda x, y: _less(y, x),
    "LessOrEqual": _at_most,
    "GreaterOrEqual": lambda x, y: _at_most(y, x),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_TESTS,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": _mod,
    "Pow": _power,
    "Sqrt": lambda x: _power(x, 0.5),
    "Reciprocal": lambda x: _divide(1.0, x),
    "Neg": operator.neg,
    "Abs": lambda x: x if least(x) >= 0 else opaque("abs(x)", x, least=0) if syms(x) else abs(x),
    "Floor": floor,
    "Ceil": _ceil,
    "Min": lambda *xs: reduce(sizes.smaller, xs),
    "Max": lambda *xs: reduce(sizes.larger, xs),
    "Not": lambda x: sizes.negated(x) if isinstance(x, Sym) else not x,
    "And": _logical("x and y", lambda known, other: known and other),
    "Or": _logical("x or y", lambda known, other: known or other),
    "Where": _choose,
}


def _axes(call: Call) -> tuple[int, ...] | None:
    axes = call.numbers(1, "axes")
    return tuple(axes) if axes else None


def _slice(call: Call, data: Any) -> Any:
    starts, ends = call.numbers(1, "starts") or [], call.numbers(2, "ends") or []
    index = [slice(None)] * data.ndim
    axes, strides = call.numbers(3, "axes") or range(len(starts)), call.numbers(4) or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, strides):
        index[axis] = slice(*bounds)
    return data[tuple(index)]


def _reshape(call: Call, data: Any) -> Any:
    shape, copies = call.numbers(1, "shape") or [], not call.get("allowzero")
    return data.reshape([data.shape[at] if size == 0 and copies else size for at, size in enumerate(shape)])


def _if_few(shape: Any, make: Callable[[], Any]) -> Any:
    return make() if math.prod(shape) <= MOST_NUMBERS else None


def filling(call: Call) -> tuple[Any, str]:
    tensor = call.get("value")
    if tensor is None:
        return 0.0, "float32"
    dtype = computed_type(tensor.dtype)
    return listed(tensor.numpy().astype(dtype).ravel())[0], dtype


def _range(call: Call, _data: Any) -> Any:
    bounds = [call.required_number(at) for at in range(3)]
    return _if_few([len(range(*bounds))], lambda: list(range(*bounds))) if type(bounds[0]) is int else None


def _reduction(function: Callable[[Any, Any], Any]) -> Callable[[Call, Any], Any]:
    def apply(call: Call, data: Any) -> Any:
        if data.ndim != 1 or not data.size or call.get("noop_with_empty_axes"):
            return None
        return np.full([1] * bool(call.get("keepdims", 1)), reduce(function, data), object)

    return apply


def _filled(call: Call, _data: Any) -> Any:
    shape = call.numbers(0) or []
    return _if_few(shape, lambda: np.full(shape, filling(call)[0], object))


def _expand(call: Call, data: Any) -> Any:
    shape = np.broadcast_shapes(data.shape, call.numbers(1) or ())
    return _if_few(shape, lambda: np.broadcast_to(data, shape))


# How many of the inputs may hold unknowns, where that is not just the first.
_DATA = {"Concat": MOST_NUMBERS, "ConstantOfShape": 0, "Range": 0}
_MOVING: dict[str, Callable[[Call, Any], Any]] = {
    "Gather": lambda call, data: np.take(data, call.input(1).values.astype(int), call.get("axis", 0)),
    "Slice": _slice,
    "Concat": lambda call, _: np.concatenate([each.values for each in call.inputs], call.get("axis", 0)),
    "Unsqueeze": lambda call, data: np.expand_dims(data, _axes(call) or ()),
    "Squeeze": lambda call, data: np.squeeze(data, _axes(call)),
    "Reshape": _reshape,
    "Transpose": lambda call, data: np.transpose(data, call.get("perm")),
    "Expand": _expand,
    "ConstantOfShape": _filled,
    "Range": _range,
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
    "ReduceMax": _reduction(sizes.larger),
    "ReduceMin": _reduction(sizes.smaller),
}
