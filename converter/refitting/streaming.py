"""Meets goals whose steps can be undone element by element, without ever holding a tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple

from converter.refitting.comparing import are_same
from converter.refitting.goals import Fold, Goal, is_met
from converter.tensor import DTYPES, Entry, Piece, Step, Streamed, Tensor, cursor, ops, steps

_MOVES = ("transpose", "reshape", "flip", "cast", "concat", "slice")
_OPPOSITES = {"add": "subtract", "subtract": "add", "scale": "divide", "divide": "scale"}
# A smaller tensor is solved in memory, where its untouched elements keep their last digit.
_LARGE_ELEMENTS = 1 << 20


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
    if not all(_can_stream(each.entry, stored) for each in group):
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


def _can_stream(entry: Entry, stored: Mapping[str, Tensor]) -> bool:
    def is_plain(step: Step) -> bool:
        if step.op in _OPPOSITES:
            is_large = entry.tensor.size > _LARGE_ELEMENTS and stored[entry.sources[0]].dtype.is_float
            return is_large and isinstance(step.argument, float) and 0 < abs(step.argument) < inf
        return step.op in _MOVES and all(_can_stream(part, stored) for part in step.operands())

    return bool(entry.sources) and all(map(is_plain, entry.history))


def _wide(tensor: Tensor) -> Entry:
    return Entry(ops.cast(tensor, DTYPES["float32"]) if tensor.dtype.bits < 32 else tensor, ())


def _moved(entry: Entry, stored: Mapping[str, Tensor], count: int | None = None) -> Tensor:
    from converter.refitting.replaying import applied

    result = Entry(stored[entry.sources[0]], ())
    for step in (step for step in entry.history[:count] if step.op != "cast"):
        result = applied(step, result, lambda part: Entry(_moved(part, stored), ()))
    return result.tensor


def _folded(fold: Fold, tensors: Mapping[str, Tensor]) -> Tensor:
    import numpy as np

    scale, shift = (steps.from_array(np.asarray(each, np.float64)) for each in (fold.scale, fold.shift))
    return steps.add(steps.scale(_wide(_moved(fold.entry, tensors)), scale), shift).tensor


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
        elif op in _OPPOSITES:
            wanted = steps.BINARY[_OPPOSITES[op]](_wide(wanted), argument).tensor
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
    tensors = [ops.cast(parts[rows], widest) for rows in order]
    joined, count = ops.concat(tensors, axis), prod(whole.shape[:axis])

    def bands() -> Iterator[Piece]:
        import numpy as np

        readers = [(cursor.Cursor(tensor), tensor.size // count) for tensor in tensors if tensor.size]
        height = max(cursor.RUN_ELEMENTS * count // joined.size, 1)
        for rows in (min(height, count - start) for start in range(0, count, height)):
            band = np.concatenate(
                [reader.take(rows * width).reshape(rows, -1) for reader, width in readers], 1
            )
            yield band.ravel().view(np.uint8).data

    return Streamed(joined.shape, widest, bands) if count > 1 and joined.size else joined
