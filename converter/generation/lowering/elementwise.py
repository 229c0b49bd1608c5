"""Arithmetic, tests and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from converter.generation.batching import batch_in
from converter.generation.lowering.call import Call, Numbers, Rule, as_array, type_named
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import shaping
from converter.generation.program import UnsupportedError, Var, variables

_SELU = 1.6732632, 1.050701
_UINT8 = 2


def _on_operands(function: Callable[..., Var]) -> Rule:
    """Single numbers stay numbers. Filled and broadcast arrays are made only if the result needs them."""

    def rule(call: Call) -> Var:
        arrays = call.arrays()
        shape = ar.broadcast_shape(*(x.shape for x in arrays))
        operands = list(map(_plain, arrays))
        if not variables(operands):
            operands[0] = arrays[0]
        result = function(call, *operands)
        is_whole = (
            all(one is other or not other.rank for one, other in zip(operands, arrays))
            and result not in arrays
        )
        return result if is_whole else shaping.broadcast(result, shape)

    return rule


def _plain(x: Var) -> Any:
    if x.op == "full" and x.dtype != "bool":
        return x["value"]
    return x["x"] if x.op == "broadcast" and not any(map(batch_in, x.shape)) else x


def _at_least(_: Call, x: Any, y: Any) -> Var:
    source = x
    while isinstance(source, Var) and source.op == "reshape":
        source = source["x"]
    counts_up = (
        isinstance(source, Var)
        and source.op == "arange"
        and (source["start"], source["step"], y) == (0, 1, 0)
    )
    return shaping.full((), True, "bool") if counts_up else ar.elementwise("ge", x=x, y=y)


def _binary(op: str) -> Rule:
    return _on_operands(lambda _, x, y: ar.elementwise(op, x=x, y=y))


def _folding(function: Callable[[Any, Any], Var]) -> Rule:
    def apply(_: Call, *xs: Any) -> Var:
        result: Var = reduce(function, sorted(xs, key=lambda x: not isinstance(x, Var)))
        return result

    return _on_operands(apply)


def _div(call: Call, x: Any, y: Any) -> Var:
    if y == 1:
        return as_array(x)
    if not variables([x, y])[0].is_float:
        return ar.elementwise("truncdiv", x=x, y=y)
    return ar.rsqrt(y["x"]) if x == 1 and y.op == "sqrt" else ar.div(x, y)


def _pow(call: Call, x: Any, y: Any) -> Var:
    dtype = call.array(0).dtype
    if y == 0.5 and "float" in dtype:
        return ar.sqrt(x)
    y = int(y) if isinstance(y, float) and y % 1 == 0 else y
    if "float" not in dtype and (isinstance(y, float) or (isinstance(y, Var) and y.is_float)):
        base = ar.cast(x, "float32") if isinstance(x, Var) else x
        return ar.cast(ar.power(base, y), dtype)
    return ar.power(x, ar.cast(y, dtype) if isinstance(y, Var) else y)


def _and(_: Call, x: Var, y: Var) -> Var:
    for known, other in ((x, y), (y, x)):
        if known.op == "full" and known["value"] is True:
            return other
    return ar.elementwise("and", x=x, y=y)


def _clip(call: Call) -> Var:
    low, high = call.number(1, "min"), call.number(2, "max")
    x = call.array()
    if any(isinstance(bound, Var) and bound.op != "full" for bound in call.inputs[1:]):
        low, high = call.optional(1), call.optional(2)
        x = x if low is None else ar.maximum(x, shaping.reshape(low, []))
        return x if high is None else ar.minimum(x, shaping.reshape(high, []))
    # Exporters write "no bound" as the end of the type's range.
    ends = [
        None if isinstance(n, int | float) and abs(n) >= (3e38 if x.is_float else 2**63 - 1) else n
        for n in (low, high)
    ]
    return ar.clip(x, *ends)


def _hard_sigmoid(call: Call) -> Var:
    alpha, beta = call.get("alpha", 0.2), call.get("beta", 0.5)
    return ar.clip(ar.add(ar.mul(call.array(), alpha), beta), 0, 1)


def _selu(call: Call) -> Var:
    alpha, gamma = call.get("alpha", _SELU[0]), call.get("gamma", _SELU[1])
    if (alpha, gamma) == _SELU:
        return ar.elementwise("selu", x=call.array())
    return ar.mul(ar.elementwise("elu", x=call.array(), alpha=alpha), gamma)


def _celu(call: Call) -> Var:
    alpha = call.get("alpha", 1.0)
    return ar.mul(ar.elementwise("elu", x=ar.mul(call.array(), 1 / alpha), alpha=1.0), alpha)


def _shrink(call: Call) -> Var:
    x, bound, bias = call.array(), call.get("lambd", 0.5), call.get("bias", 0.0)
    return ar.where(ar.less(x, -bound), ar.add(x, bias), ar.where(ar.greater(x, bound), ar.sub(x, bias), 0.0))


def _is_inf(call: Call) -> Var:
    x, signs = call.array(), (call.get("detect_negative", 1), call.get("detect_positive", 1))
    if all(signs):
        return ar.elementwise("isinf", x=x)
    return ar.equal(x, float("inf" if signs[1] else "-inf" if signs[0] else "nan"))


def _dropout(call: Call) -> list[Var]:
    if call.number(2, default=False) is not False and call.number(1, default=0.5) != 0:
        raise UnsupportedError("it may be in training mode")
    x = call.array()
    return [x, shaping.full(x.shape, True, "bool")]


def _cast(call: Call) -> Var:
    like = call.input(1)
    dtype = like.dtype if isinstance(like, Var | Numbers) else type_named(call.get("to"))
    x = call.array()
    if x.op == "full" and isinstance(x["value"], int) and dtype in ("float32", "int64", "bool"):
        return shaping.full(x.shape, {"float32": float, "int64": int, "bool": bool}[dtype](x["value"]), dtype)
    return ar.cast(x, dtype)


def _prelu(call: Call) -> Var:
    x, slope = call.array(), call.array(1)
    if slope.op == "full" and x.is_float:
        return ar.elementwise("leaky_relu", x=x, slope=slope["value"])
    return ar.elementwise("prelu", x=x, slope=slope)


def _per_axis(call: Call, position: int) -> Any:
    """A quantiser's scale or zero point."""
    if call.get("block_size"):
        raise UnsupportedError("activations that are quantised in blocks cannot be written")
    axis = call.get("axis", 1)
    if (factor := call.optional(position)) is None or factor.op == "full":
        return factor["value"] if factor else 0
    trailing = (
        0 if factor.shape in ((), (1,)) else call.array().rank - 1 - ar.axes_of(call.array(), [axis])[0]
    )
    return shaping.reshape(ar.cast(factor, "float32"), [*factor.shape, *[1] * trailing])


def _quantize(call: Call) -> Var:
    dtype = call.array(2).dtype if call.optional(2) else type_named(call.get("output_dtype") or _UINT8)
    codes = ar.elementwise("round", x=ar.div(ar.cast(call.array(), "float32"), _per_axis(call, 1)))
    return ar.cast(
        ar.clip(ar.add(codes, _per_axis(call, 2)), np.iinfo(dtype).min, np.iinfo(dtype).max), dtype
    )


def _dequantize(call: Call) -> Var:
    return ar.mul(ar.sub(ar.cast(call.array(), "float32"), _per_axis(call, 2)), _per_axis(call, 1))


def _unary(op: str) -> Rule:
    return lambda call: ar.elementwise(op, x=call.array())


_SAME_NAME = (
    *("Neg", "Abs", "Exp", "Log", "Sqrt", "Erf", "Floor", "Ceil", "Round", "Sign", "IsNaN", "Not"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Log1p", "Expm1", "Sigmoid", "Softplus", "Softsign", "Mish"),
)
_BINARY = {
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"},
    **{"Or": "or", "Xor": "xor", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"},
}
RULES: dict[str, Rule] = {
    **{name: _unary(name.lower()) for name in _SAME_NAME},
    **{name: _binary(op) for name, op in _BINARY.items()},
    "Add": _folding(ar.add),
    "Sum": _folding(ar.add),
    "Mean": lambda call: ar.div(reduce(ar.add, call.arrays()), len(call.inputs)),
    "Mul": _folding(ar.mul),
    "Max": _folding(ar.maximum),
    "Min": _folding(ar.minimum),
    "Sub": _on_operands(lambda _, x, y: ar.sub(x, y)),
    "Div": _on_operands(_div),
    "Reciprocal": lambda call: _div(call, 1, call.array()),
    "Pow": _on_operands(_pow),
    "Mod": _on_operands(lambda call, x, y: ar.elementwise("fmod" if call.get("fmod") else "mod", x=x, y=y)),
    "GreaterOrEqual": _on_operands(_at_least),
    "And": _on_operands(_and),
    "BitwiseNot": _unary("not"),
    "BitShift": _on_operands(
        lambda call, x, y: ar.elementwise(
            f"shift_{call.choice('direction', 'LEFT', 'RIGHT').lower()}", x=x, y=y
        )
    ),
    "Where": _on_operands(lambda call, *operands: ar.where(*operands, dtype=call.array(1).dtype)),  # type: ignore[misc]
    "IsInf": _is_inf,
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Dropout": _dropout,
    "Clip": _clip,
    "Relu": lambda call: ar.clip(call.array(), 0, None),
    "LeakyRelu": lambda call: ar.elementwise("leaky_relu", x=call.array(), slope=call.get("alpha", 0.01)),
    "PRelu": _prelu,
    "Elu": lambda call: ar.elementwise("elu", x=call.array(), alpha=call.get("alpha", 1.0)),
    "Selu": _selu,
    "Celu": _celu,
    "Shrink": _shrink,
    "ThresholdedRelu": lambda call: ar.where(
        ar.greater(call.array(), call.get("alpha", 1.0)), call.array(), 0.0
    ),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _unary("hard_swish"),
    "Swish": lambda call: ar.mul(call.array(), ar.sigmoid(ar.mul(call.array(), call.get("alpha", 1.0)))),
    "Gelu": lambda call: _unary(
        "gelu_tanh" if call.choice("approximate", "none", "tanh") == "tanh" else "gelu"
    )(call),
}
