"""Meets goals whose steps only move elements, one for one, without ever holding a tensor."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from converter.refitting.comparing import are_same
from converter.refitting.goals import Fold, Goal, is_met
from converter.tensor import Entry, Tensor, ops

_MOVES = ("transpose", "reshape", "flip", "cast", "concat", "slice")


class _Share(NamedTuple):
    """What an entry must give once `done` of its steps are."""

    entry: Entry
    done: int
    wanted: Tensor


def streamed(group: Sequence[Goal | Fold], stored: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The new stored tensors, not yet in their stored types. None if the goals need more than this."""
    if (
        len(group) == 1
        and isinstance(goal := group[0], Goal)
        and goal.entry.sources
        and not goal.entry.history
    ):
        return {goal.entry.sources[0]: goal.wanted}
    if not all(_only_moves(each.entry) for each in group):
        return None
    goals = [each for each in group if isinstance(each, Goal)]
    # What was not tuned keeps the digits that the port's cast dropped.
    wanted = [_moved(each.entry, stored) if group[1:] and is_met(each) else each.wanted for each in goals]
    found = _moved_back([_Share(g.entry, len(g.entry.history), w) for g, w in zip(goals, wanted)], stored)
    for fold in (each for each in group if isinstance(each, Fold)):
        if found is None or not found.keys() >= set(fold.entry.sources) or len(goals) + 1 < len(group):
            return None
        more = _moved_back([_Share(fold.entry, len(fold.entry.history), _folded(fold, found))], stored)
        found = more and found | more
    return found


def _only_moves(entry: Entry) -> bool:
    steps = entry.history
    return bool(entry.sources) and all(s.op in _MOVES and all(map(_only_moves, s.operands())) for s in steps)


def _moved(entry: Entry, stored: Mapping[str, Tensor], count: int | None = None) -> Tensor:
    from converter.refitting.replaying import applied

    result = Entry(stored[entry.sources[0]], ())
    for step in (step for step in entry.history[:count] if step.op != "cast"):
        result = applied(step, result, lambda part: Entry(_moved(part, stored), ()))
    return result.tensor


def _folded(fold: Fold, tensors: Mapping[str, Tensor]) -> Tensor:
    import numpy as np

    from converter.tensor import DTYPES, steps

    scale, shift = (steps.from_array(np.asarray(each, np.float64)) for each in (fold.scale, fold.shift))
    before = _moved(fold.entry, tensors)
    wide = Entry(ops.cast(before, DTYPES["float32"]) if before.dtype.bits < 32 else before, ())
    return steps.add(steps.scale(wide, scale), shift).tensor


def _moved_back(shares: list[_Share], stored: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """None unless the shares cover each of their tensors, and agree where they meet."""
    from converter.layers.entries import recipe

    found: dict[str, Tensor] = {}
    slices: dict[Hashable, dict[range, Tensor]] = {}
    while shares:
        entry, count, wanted = shares.pop()
        if not count:
            first = found.setdefault(entry.sources[0], wanted)
            if first.dtype is not wanted.dtype or not are_same(first, wanted):
                return None
            continue
        (op, argument, *_), before = entry.history[count - 1], _moved(entry, stored, count - 1)
        if op == "transpose":
            wanted = ops.transpose(wanted, sorted(range(wanted.ndim), key=argument.__getitem__))
        elif op == "flip":
            wanted = ops.flip(wanted, argument)
        elif op == "reshape":
            wanted = ops.reshape(wanted, before.shape)
        elif op == "concat":
            axis, parts = argument["axis"], argument["with"]
            wanted, *rest = ops.split(
                wanted, axis, [t.shape[axis] for t in (before, *(p.tensor for p in parts))]
            )
            shares += (_Share(part, len(part.history), own) for part, own in zip(parts, rest))
        elif op == "slice":
            axis, whole = argument["axis"], Entry(before, entry.sources[:1], entry.history[: count - 1])
            parts = slices.setdefault(place := (recipe(whole), axis), {})
            rows = range(before.shape[axis])[slice(*map(argument.get, ("start", "stop", "step")))]
            if rows.step != 1 or parts.setdefault(rows, wanted) is not wanted:
                return None
            if (joined := _tiled(parts, before, axis)) is None:
                continue
            wanted = joined
            del slices[place]
        shares.append(_Share(entry, count - 1, wanted))
    return None if slices else found


def _tiled(parts: Mapping[range, Tensor], whole: Tensor, axis: int) -> Tensor | None:
    order = sorted(parts, key=lambda rows: rows.start)
    if [rows.start for rows in order] + [whole.shape[axis]] != [0] + [rows.stop for rows in order]:
        return None
    widest = max((part.dtype for part in parts.values()), key=lambda dtype: dtype.bits)
    return ops.concat([ops.cast(parts[rows], widest) for rows in order], axis)
