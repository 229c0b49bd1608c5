"""LSTM, GRU and RNN."""

from __future__ import annotations

from converter.generation.batching import batch_in, keep_apart
from converter.generation.building import emit_several
from converter.generation.lowering.call import Call, Numbers, Rule, short
from converter.generation.primitives import shaping
from converter.generation.program import InvalidError, Shape, Type, UnsupportedError, Var
from converter.layers.kinds.recurrent import DEFAULT_ACTIVATIONS

_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "HardSigmoid", "Softsign", "Softplus")


def _recurrent(call: Call) -> list[Var]:
    """The primitive is batch first, with states that are [directions, batch, hidden]."""
    x, kind, is_batch_first = call.array(), call.type.lower(), call.get("layout")
    if x.rank != 3:
        raise InvalidError(f"its input has {x.rank} dimensions")
    x = x if is_batch_first else shaping.transpose(x, [1, 0, 2])
    keep_apart(x.shape[1:])
    (batch, length, _), (directions, _, hidden) = x.shape, call.array(2).shape
    if not isinstance(directions, int) or not isinstance(hidden, int):
        raise UnsupportedError("its weights have no fixed shape")
    usual = DEFAULT_ACTIVATIONS[kind]
    activations = tuple(name[0].upper() + name[1:] for name in call.get("activations") or usual * directions)
    if not set(activations) <= set(_ACTIVATIONS) or not _has_usual_slopes(call):
        raise UnsupportedError(f"the activations {', '.join(activations)} cannot be written")
    if call.get("input_forget"):
        raise UnsupportedError("input_forget cannot be written")
    shape, count = (directions, batch, hidden), 2 if kind == "lstm" else 1
    states = [_state(call, 5 + at, shape) for at in range(count)]
    if any(states):
        states = [state or shaping.full(shape, 0.0, x.dtype) for state in states]
    args = {
        "x": x,
        "state": states if any(states) else None,
        "lengths": _lengths(call, length),
        "input": call.array(1),
        "hidden": call.array(2),
        "bias": call.optional(3),
        "peephole": None if _is_zero(peephole := call.optional(7)) else peephole,
        "kind": kind,
        "direction": call.choice("direction", "forward", "reverse", "bidirectional"),
        "activations": activations,
        "clip": call.get("clip"),
        "linear_before_reset": bool(call.get("linear_before_reset")),
    }
    types = [Type(x.dtype, (batch, length, directions * hidden)), *[Type(x.dtype, shape)] * count]
    sequence, *last = emit_several("recurrent", types, args)
    sequence = shaping.reshape(sequence, [batch, length, directions, hidden])
    if is_batch_first:
        return [sequence, *(shaping.transpose(state, [1, 0, 2]) for state in last)]
    return [shaping.transpose(sequence, [1, 2, 0, 3]), *last]


def _has_usual_slopes(call: Call) -> bool:
    stated = (("activation_alpha", 0.2), ("activation_beta", 0.5))
    return all(short(number) == usual for name, usual in stated for number in call.get(name, ()))


def _is_zero(x: Var | None) -> bool:
    while x is not None and x.op in ("broadcast", "reshape", "slice", "tile", "transpose"):
        x = x["x"]
    if x is None or x.op == "full":
        return x is None or x["value"] == 0
    return x.constant is not None and not x.constant.tensor.numpy().any()


def _state(call: Call, position: int, shape: Shape) -> Var | None:
    state = call.optional(position)
    if state is None or _is_zero(state):
        return None
    if state.rank != 3:
        raise InvalidError(f"its state has {state.rank} dimensions")
    state = shaping.transpose(state, [1, 0, 2]) if call.get("layout") else state
    keep_apart([state.shape[0], state.shape[2]])
    return shaping.broadcast(state, (1, shape[1], 1)) if batch_in(shape[1]) else state


def _lengths(call: Call, length: object) -> Var | None:
    """None if every sequence is whole."""
    given = call.input(4)
    if given is None or (isinstance(given, Numbers) and set(given.flat) == {length}):
        return None
    lengths = call.array(4)
    return None if lengths.op == "full" and lengths["value"] == length else lengths


RULES: dict[str, Rule] = dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent)
