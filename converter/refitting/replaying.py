"""Runs a recorded step again, on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from converter.tensor import DTYPES, Entry, Step, Tensor, quantised, steps

_STEPS: dict[str, Callable[[Entry, Any], Entry]] = {
    **steps.STEPS,
    **quantised.STEPS,
    "concat": lambda entry, a: _joined([entry, *a["with"]], a["axis"]),
}


def _joined(parts: list[Entry], axis: int) -> Entry:
    """Some parts may be held more precisely than the file holds them."""
    widest = max((part.tensor.dtype for part in parts), key=lambda dtype: dtype.bits)
    return steps.concat([steps.cast(part, widest) for part in parts], axis)


def applied(step: Step, entry: Entry, operand: Callable[[Entry], Entry] = lambda entry: entry) -> Entry:
    """`operand` gives what stands in for each of the step's own tensors."""
    return _STEPS[step.op](entry, _substituted(step.argument, operand))


def is_made(entry: Entry) -> bool:
    """Whether its history starts from nothing, and not from its first source."""
    return bool(entry.history) and entry.history[0].op in steps.MAKERS


def start_of(entry: Entry, stored: Callable[[str], Tensor]) -> Entry:
    """The entry before its first step, or just after one that makes it."""
    if not is_made(entry):
        return Entry(stored(entry.sources[0]), entry.sources[:1])
    op, made = entry.history[0][:2]
    return (
        steps.values(made)
        if op == "values"
        else steps.fill(made["value"], made["shape"], DTYPES[made["dtype"]])
    )


def replayed(entry: Entry, stored: Callable[[str], Tensor], count: int | None = None) -> Entry:
    """The entry after `count` of its steps, if the file held these tensors."""
    if not entry.sources and count is None:
        return entry
    result = start_of(entry, stored)
    for step in entry.history[is_made(entry) : count]:
        result = applied(step, result, lambda operand: replayed(operand, stored))
    return result


def _substituted(argument: Any, operand: Callable[[Entry], Entry]) -> Any:
    if isinstance(argument, Entry):
        return operand(argument)
    if isinstance(argument, Mapping):
        return {key: _substituted(item, operand) for key, item in argument.items()}
    is_entries = type(argument) is list and argument and isinstance(argument[0], Entry)
    return list(map(operand, argument)) if is_entries else argument
