"""Elementwise operations, reductions and products. An operand is a Var, or else a number or a Sym."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from converter.generation.batching import batch_in, keep_apart, require_open
from converter.generation.building import emit
from converter.generation.program import InvalidError, MixedBatchError, Shape, Type, Var, variables
from converter.generation.sizes import Size, Sym, largest

TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")
ELEMENTWISE = frozenset(
    {
        *TESTS,
        *("add", "sub", "mul", "div", "floordiv", "truncdiv", "mod", "fmod", "pow", "maximum", "minimum"),
        *("and", "or", "xor", "not", "shift_left", "shift_right", "where", "clip", "cast"),
        *(
            "neg",
            "abs",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sqrt",
            "rsqrt",
            "erf",
            "floor",
            "ceil",
            "round",
            "sign",
        ),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("relu", "relu6", "leaky_relu", "elu", "selu", "sigmoid", "hard_sigmoid", "softplus", "softsign"),
        *("prelu", "gelu", "gelu_tanh", "silu", "hard_swish", "mish"),
    }
)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "logsumexp")


def merged(first: Size, second: Size) -> Size:
    """The length that two lengths broadcast to."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    if batch_in(first) or batch_in(second):
        raise MixedBatchError
    if isinstance(first, int) and isinstance(second, int):
        raise InvalidError(f"lengths {first} and {second} do not broadcast")
    if isinstance(first, int) or isinstance(second, int):
        return first if isinstance(first, int) else second
    # The file says that these are equal, and here it uses them so.
    if first.atom and second.atom and first.atom.declared and first.atom.declared == second.atom.declared:
        return min(first, second, key=lambda size: size.atom.serial if size.atom else 0)
    longer: Size = largest([first, second])
    return longer


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Size] = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        result.insert(0, sizes[0])
        for size in sizes[1:]:
            result[0] = merged(result[0], size)
    if sum(bool(batch_in(size)) for size in result) > 1:
        raise MixedBatchError
    return tuple(result)


def axes_of(x: Var, axes: Iterable[int]) -> tuple[int, ...]:
    """Counted from the front."""
    given = list(axes)
    if not all(-x.rank <= axis < x.rank for axis in given):
        raise InvalidError(f"axes {given} do not fit {x.rank} dimensions")
    return tuple(axis % x.rank for axis in given)


def along(x: Var, axis: int) -> int:
    """The axis that an operation works along, counted from the front."""
    (axis,) = axes_of(x, [axis])
    keep_apart([x.shape[axis]])
    return axis


def elementwise(op: str, dtype: str | None = None, /, **args: Any) -> Var:
    if op in _MIRRORED and not isinstance(args["x"], Var):
        op, args = _MIRRORED[op], {"x": args["y"], "y": args["x"]}
    arrays = variables(list(args.values()))
    shape = broadcast_shape(*(var.shape for var in arrays))
    return emit(op, Type("bool" if op in TESTS else dtype or arrays[0].dtype, shape), **args)


def unary(op: str) -> Callable[[Var], Var]:
    return lambda x: elementwise(op, x=x)


def binary(op: str) -> Callable[[Any, Any], Var]:
    return lambda x, y: elementwise(op, x=x, y=y)


exp, log, sqrt, rsqrt, tanh, sigmoid = map(unary, ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid"))
neg, absolute, sign, floor, negation = map(unary, ("neg", "abs", "sign", "floor", "not"))
div, power, mod, less, greater, equal = map(binary, ("div", "pow", "mod", "lt", "gt", "eq"))


def add(x: Any, y: Any) -> Var:
    return _unless_neutral("add", x, y, 0)


def mul(x: Any, y: Any) -> Var:
    return _unless_neutral("mul", x, y, 1)


def sub(x: Any, y: Any) -> Var:
    result: Var = x if y == 0 else elementwise("sub", x=x, y=y)
    return result


def _unless_neutral(op: str, x: Any, y: Any, neutral: int) -> Var:
    x, y = (x, y) if isinstance(x, Var) else (y, x)
    result: Var = x if y == neutral else elementwise(op, x=x, y=y)
    return result


def where(condition: Var, x: Any, y: Any, dtype: str | None = None) -> Var:
    dtype = dtype or variables([x, y])[0].dtype
    result = elementwise("where", dtype, condition=condition, x=x, y=y)
    is_usual = variables([x, y]) or dtype == "float32"
    return result if is_usual else emit("cast", result.type, x=result, dtype=dtype)


def clip(x: Var, low: Any, high: Any) -> Var:
    low, high = None if low == -math.inf else low, None if high == math.inf else high
    if (low, high) == (None, None):
        return x
    if x.is_float and low == 0 and high in (None, 6):
        return elementwise("relu" if high is None else "relu6", x=x)
    return elementwise("clip", x=x, low=low, high=high)


def maximum(x: Any, y: Any) -> Var:
    x, y = (x, y) if isinstance(x, Var) else (y, x)
    return elementwise("maximum", x=x, y=y) if isinstance(y, Var) else clip(x, y, None)


def minimum(x: Any, y: Any) -> Var:
    x, y = (x, y) if isinstance(x, Var) else (y, x)
    return elementwise("minimum", x=x, y=y) if isinstance(y, Var) else clip(x, None, y)


def cast(x: Var, dtype: str) -> Var:
    return x if x.dtype == dtype else elementwise("cast", dtype, x=x, dtype=dtype)


def reduce(op: str, x: Var, axes: Iterable[int], keepdims: bool = True, dtype: str | None = None) -> Var:
    """Also argmax and argmin, over one axis."""
    over = tuple(sorted({along(x, axis) for axis in axes}))
    if not over:
        return x
    shape = tuple(1 if at in over else size for at, size in enumerate(x.shape) if keepdims or at not in over)
    return emit(op, Type(dtype or x.dtype, shape), x=x, axes=over, keepdims=keepdims)


def scan(op: str, x: Var, axis: int, dtype: str | None = None) -> Var:
    """What keeps the shape and works along one axis: softmax, log_softmax, cumsum, cumprod or argsort."""
    return emit(op, Type(dtype or x.dtype, x.shape), x=x, axis=along(x, axis))


def standardise(x: Var, axes: Iterable[int], epsilon: float, centres: bool = True) -> Var:
    over = tuple(sorted(along(x, axis) for axis in axes))
    return emit("standardise", x.type, x=x, axes=over, epsilon=epsilon, centres=centres)


def matmul(x: Var, y: Var) -> Var:
    if not x.rank or not y.rank:
        raise InvalidError("a scalar has no matrix product")
    inner = x.shape[-1], y.shape[-2:][0]
    keep_apart(inner)
    require_open(*inner)
    if not any(isinstance(size, Sym) for size in inner) and inner[0] != inner[1]:
        raise InvalidError(f"lengths {inner[0]} and {inner[1]} do not multiply")
    shape = (*broadcast_shape(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *y.shape[-1:][: y.rank - 1])
    return emit("matmul", Type(x.dtype, broadcast_shape(shape)), x=x, y=y)


def einsum(terms: Sequence[str], result: str, xs: Sequence[Var]) -> Var:
    """Each axis has a letter."""
    sizes: dict[str, Size] = {}
    for term, x in zip(terms, xs, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            sizes[letter] = merged(sizes.get(letter, 1), size)
    keep_apart(size for letter, size in sizes.items() if letter not in result)
    shape = broadcast_shape(tuple(sizes[letter] for letter in result))
    return emit("einsum", Type(xs[0].dtype, shape), equation=f"{','.join(terms)}->{result}", xs=xs)
