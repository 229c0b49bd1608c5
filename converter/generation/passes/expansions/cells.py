"""A recurrent layer as one sweep for each direction, and a sweep as a loop over its cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from converter.generation.building import emit_several
from converter.generation.primitives import arithmetic as ar
from converter.generation.primitives import control, lookups, shaping
from converter.generation.program import Type, Var
from converter.generation.sizes import Sym

_WEIGHTS = ("input", "hidden", "bias", "peephole")


def _recurrent(
    x: Var, state: Sequence[Var] | None, direction: str, activations: Sequence[str], **stated: Any
) -> list[Var]:
    """A sweep runs forwards. Its states are [batch, hidden], and its weights keep their first axis."""
    count, _, hidden = stated["hidden"].shape
    each, lengths, results = len(activations) // count, stated["lengths"], []
    for at in range(count):

        def turned(y: Var, goes_back: bool = direction == "reverse" or at == 1) -> Var:
            if lengths is None or not goes_back:
                return shaping.flip(y, [1] * goes_back)
            return lookups.reversed_within(y, shaping.unsqueeze(lengths, [1, 2]), 1)

        weights = {
            role: shaping.split(stated[role], [1] * count, 0)[at]
            for role in _WEIGHTS
            if stated[role] is not None
        }
        args = (
            stated
            | weights
            | {"x": turned(x), "state": state and [shaping.select(part, 0, at) for part in state]}
        )
        args |= {"direction": "forward", "activations": activations[at * each : (at + 1) * each]}
        last = [Type(x.dtype, (x.shape[0], hidden))] * (2 if stated["kind"] == "lstm" else 1)
        sequence, *ends = emit_several("sweep", [Type(x.dtype, (*x.shape[:2], hidden)), *last], args)
        results.append([turned(sequence), *ends])
    sequences, *states = zip(*results)
    return [shaping.concat(sequences, 2), *(shaping.stack(parts, 0) for parts in states)]


def _sweep(x: Var, state: Sequence[Var] | None, lengths: Var | None, kind: str, **stated: Any) -> list[Var]:
    own, recurrent, bias, peephole = (
        stated[role] and shaping.squeeze(stated[role], [0]) for role in _WEIGHTS
    )
    rows, hidden = recurrent.shape
    biases = shaping.split(bias, [rows, rows], 0) if bias else (0, 0)
    inputs = ar.add(ar.matmul(x, shaping.swap_last(own)), biases[0])
    functions = [_activation(name, stated["clip"]) for name in stated["activations"]]

    def gates(y: Var) -> Sequence[Var]:
        return shaping.split(y, [hidden] * (y.shape[-1] // hidden), -1)

    def cell(given: Var, h: Var, c: Var | None = None) -> list[Var]:
        if kind == "gru" and not stated["linear_before_reset"]:
            matrices = shaping.split(shaping.swap_last(recurrent), [hidden] * 3, 1)
            parts = gates(ar.add(given, biases[1]))
            update, reset = (functions[0](ar.add(parts[at], ar.matmul(h, matrices[at]))) for at in range(2))
            new = functions[1](ar.add(parts[2], ar.matmul(ar.mul(reset, h), matrices[2])))
            return [ar.add(ar.mul(ar.sub(1.0, update), new), ar.mul(update, h))]
        remembered = ar.add(ar.matmul(h, shaping.swap_last(recurrent)), biases[1])
        if kind == "gru":
            parts, kept = gates(given), gates(remembered)
            update, reset = (functions[0](ar.add(parts[at], kept[at])) for at in range(2))
            new = functions[1](ar.add(parts[2], ar.mul(reset, kept[2])))
            return [ar.add(ar.mul(ar.sub(1.0, update), new), ar.mul(update, h))]
        if c is None:
            return [functions[0](ar.add(given, remembered))]
        entry, output, forget, new = gates(ar.add(given, remembered))

        def gate(y: Var, at: int, memory: Var) -> Var:
            return functions[0](ar.add(y, ar.mul(memory, gates(peephole)[at])) if peephole else y)

        c = ar.add(ar.mul(gate(forget, 2, c), c), ar.mul(gate(entry, 0, c), functions[1](new)))
        return [ar.mul(gate(output, 1, c), _activation(stated["activations"][2], None)(c)), c]

    def step(index: Sym, before: Sequence[Var]) -> control.Step:
        after = cell(shaping.select(inputs, 1, index), *before)
        if lengths is None:
            return control.Step(None, after, after[:1])
        goes_on = shaping.unsqueeze(ar.greater(lengths, index), [1])
        held = [ar.where(goes_on, new, old) for new, old in zip(after, before)]
        return control.Step(None, held, [ar.where(goes_on, after[0], 0.0)])

    zeros = [shaping.full((x.shape[0], hidden), 0.0, x.dtype)] * (2 if kind == "lstm" else 1)
    last, (sequence,) = control.loop(x.shape[1], None, state or zeros, step)
    return [shaping.transpose(sequence, [1, 0, 2]), *last]


def _activation(name: str, bound: float | None) -> Callable[[Var], Var]:
    def apply(x: Var) -> Var:
        x = x if bound is None else ar.clip(x, -bound, bound)
        if name == "HardSigmoid":
            return ar.clip(ar.add(ar.mul(x, 0.2), 0.5), 0, 1)
        return ar.elementwise(name.lower(), x=x)

    return apply


EXPANSIONS: dict[str, Callable[..., Any]] = {"recurrent": _recurrent, "sweep": _sweep}
