"""Lays the program that JAX makes of a model out flat. This serves Keras on JAX too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converter.lockstep.tape import Axes, Kind, Node, Role, Tape, Var, kinds_by_name
from converter.tensor import Array

_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: "dot_general conv_general_dilated",
        Kind.LOOKUP: "gather",
        Kind.ADD: "add add_any",
        Kind.SUBTRACT: "sub",
        Kind.MULTIPLY: "mul",
        Kind.DIVIDE: "div",
        Kind.RESHAPE: "reshape squeeze convert_element_type copy stop_gradient sharding_constraint",
        Kind.TRANSPOSE: "transpose",
        Kind.BROADCAST: "broadcast_in_dim",
        Kind.MOVE: "slice dynamic_slice split concatenate stack unstack rev pad tile",
    }
)
_PUBLIC_NAMES = {
    "dot_general": "matmul",
    "conv_general_dilated": "conv",
    "reduce_window_max": "max_pool",
    "reduce_window_sum": "avg_pool",
    "reduce_sum": "sum",
    "reduce_max": "max",
    "max": "maximum (as in relu)",
    "logistic": "sigmoid",
    "select_n": "where",
    "integer_pow": "power",
    "rev": "flip",
    "add_any": "add",
}
_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "remat",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
}
# A longer scan stays one operation.
_MOST_STEPS = 128


class Tracer:
    """For a live model whose `call` takes the parameters as `state`."""

    def __init__(self, live: Any) -> None:
        self._live = live

    def trace(self, inputs: Mapping[str, Array]) -> Tape:
        live, tape = self._live, Tape(jnp.asarray, np.asarray, lambda name: _PUBLIC_NAMES.get(name, name))
        slots = {key: each.slot for key, each in live.survey.parameters.items() if each.slot.dtype.is_float}
        # Flags and rates stay plain values, so that the model's code may branch on them.
        settings = {
            name: array
            for name, array in inputs.items()
            if array.size == 1 and array.ndim < 2 and array.dtype.kind != "f"
        }
        tensors = live.to_tensors({name: array for name, array in inputs.items() if name not in settings})
        places = list[str]()

        def forward(state: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            given = {**inputs, **dict(zip(tensors, arrays))}
            results = live.results(live.call(given, dict(zip(slots, state))))
            places[:] = results
            return list(results.values())

        state = [jax.ShapeDtypeStruct(slot.shape, slot.dtype.numpy()) for slot in slots.values()]
        with live.inference():
            program = jax.make_jaxpr(forward)(state, list(tensors.values()))
        parameters = [tape.parameter(key, slot.shape) for key, slot in slots.items()]
        given = [_fixed(array, Role.ACTIVATION) for array in tensors.values()]
        tape.finish(dict(zip(places, _inline(tape, program, [*parameters, *given]))))
        return tape


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _fixed(value: Any, role: Role = Role.CONSTANT, dtype: Any = None) -> Var:
    dtype = value.dtype if dtype is None else dtype
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    array = value if is_key else np.asarray(value, np.float32 if _is_float(dtype) else dtype)
    return Var(array.shape, _is_float(dtype), role, array)


def _inline(tape: Tape, program: Any, arguments: Sequence[Var]) -> list[Var]:
    body = getattr(program, "jaxpr", program)
    constants = zip(body.constvars, getattr(program, "consts", ()))
    known = {
        **{var: _fixed(value, dtype=var.aval.dtype) for var, value in constants},
        **dict(zip(body.invars, arguments)),
    }

    def read(atom: Any) -> Var:
        return _fixed(atom.val, dtype=atom.aval.dtype) if hasattr(atom, "val") else known[atom]

    for equation in body.eqns:
        name, settings, inputs = equation.primitive.name, equation.params, list(map(read, equation.invars))
        if name in _CALLS:
            outputs = _inline(tape, settings.get("jaxpr") or settings["call_jaxpr"], inputs)
        elif name == "scan" and 0 < settings["length"] <= _MOST_STEPS:
            outputs = _unroll(tape, settings, inputs)
        else:
            outputs = _add(tape, equation, inputs)
        known.update(zip(equation.outvars, outputs))
    return list(map(read, body.outvars))


def _add(tape: Tape, equation: Any, inputs: Sequence[Var]) -> list[Var]:
    primitive, name = equation.primitive, equation.primitive.name
    settings = {key: np.dtype("float32") if _is_narrow(v) else v for key, v in equation.params.items()}
    results = [(var.aval.shape, _is_float(var.aval.dtype)) for var in equation.outvars]
    kind = _KINDS.get(name, Kind.OTHER)
    if kind is Kind.RESHAPE and ((settings.get("dimensions") and name == "reshape") or not results[0][1]):
        kind = Kind.OTHER
    if kind is Kind.BROADCAST and np.prod(results[0][0]) == inputs[0].size:
        kind = Kind.RESHAPE

    def run(*arrays: Any) -> list[Any]:
        made = primitive.bind(*arrays, **settings)
        return list(made) if primitive.multiple_results else [made]

    return tape.add(Node(name, kind, run, inputs, _axes(name, settings)), results)


def _is_narrow(setting: Any) -> bool:
    return isinstance(setting, np.dtype) and _is_float(setting)


def _axes(name: str, settings: Mapping[str, Any]) -> Sequence[Axes]:
    if name == "dot_general":
        summed, batch = settings["dimension_numbers"]
        return [Axes(tuple(sorted(summed[at])), tuple(sorted(batch[at]))) for at in (0, 1)]
    if name == "conv_general_dilated":
        data, kernel, _ = settings["dimension_numbers"]
        return Axes((data[1],)), Axes(tuple(kernel[1:]))
    return ()


def _unroll(tape: Tape, settings: Mapping[str, Any], inputs: Sequence[Var]) -> list[Var]:
    def moved(name: str, move: Callable[..., Any], given: Sequence[Var], shape: Sequence[int]) -> Var:
        return tape.add(
            Node(name, Kind.MOVE, lambda *arrays: [move(*arrays)], given), [(shape, given[0].is_float)]
        )[0]

    fixed, count, length = settings["num_consts"], settings["num_carry"], settings["length"]
    carried, outputs = list(inputs[fixed : fixed + count]), {}
    for step in range(length)[:: -1 if settings["reverse"] else 1]:
        at = partial(jax.lax.dynamic_index_in_dim, index=step, keepdims=False)
        items = [moved("step", at, [var], var.shape[1:]) for var in inputs[fixed + count :]]
        results = _inline(tape, settings["jaxpr"], [*inputs[:fixed], *carried, *items])
        carried, outputs[step] = results[:count], results[count:]
    columns = zip(*(outputs[step] for step in range(length)))
    return carried + [
        moved("stack", lambda *a: jnp.stack(a), each, (length, *each[0].shape)) for each in columns
    ]
