"""Which bodies of an If, a Loop or a Scan a run went through, and on what."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from converter.graph import Body, Op, Value

# By then a state that starts as zeros has met every weight.
_MOST_TURNS = 4


def body_runs(op: Op, known: Callable[[Value], Any]) -> Iterator[tuple[Body, Sequence[Any]]]:
    """Each body with its inputs, as values of the graph or as arrays. Run one before asking for the next."""
    if op.type == "If":
        yield op.bodies["then_branch" if np.all(known(op.input(0))) else "else_branch"], ()
    elif op.type == "Loop":
        yield from _loop_turns(op, op.bodies["body"], known)
    elif op.type == "Scan" and op.opset > 8:
        yield from _scan_turns(op, op.bodies["body"], known)


def _loop_turns(op: Op, body: Body, known: Callable[[Value], Any]) -> Iterator[tuple[Body, Sequence[Any]]]:
    count = int(np.min(known(op.input(0)), initial=_MOST_TURNS)) if op.input(0) else _MOST_TURNS
    condition, carried = op.input(1), op.inputs[2:]
    for turn in range(count):
        if op.input(1) and not np.all(known(condition)):
            return
        controls = [
            np.full([1] * (value.rank or 0), n) for value, n in zip(body.inputs, (np.int64(turn), True))
        ]
        yield body, [*controls, *carried]
        condition, *carried = body.outputs[: len(carried) + 1]


def _scan_turns(op: Op, body: Body, known: Callable[[Value], Any]) -> Iterator[tuple[Body, Sequence[Any]]]:
    count = op.attributes["num_scan_inputs"]
    carried = op.inputs[:-count]
    axes, backwards = (
        op.attributes.get(f"scan_input_{name}") or [0] * count for name in ("axes", "directions")
    )
    sequences = [
        np.moveaxis(known(value), axis, 0)[:: -1 if is_backward else 1]
        for value, axis, is_backward in zip(op.inputs[-count:], axes, backwards)
    ]
    for turn in range(min(len(sequences[0]), _MOST_TURNS)):
        yield body, [*carried, *(np.array(sequence[turn]) for sequence in sequences)]
        carried = body.outputs[: len(carried)]
