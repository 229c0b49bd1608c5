"""The file may hold a parameter again where the port never looked: transposed, scaled, or spread out.

Such a constant is known by its values, which are those of something whose new values are known.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from converter.graph import FloatGraph, Value, tied_copies
from converter.lockstep.filling import floats
from converter.lockstep.picking import orders
from converter.reader import Node
from converter.refitting import solving
from converter.refitting.goals import Goal, Unfit
from converter.refitting.solution import Solution
from converter.refitting.undoing import as_tensor
from converter.tensor import Array, Entry, Shape

# A shorter one could be a multiple of another by chance.
_SHORTEST_SCALED = 8
_SAME, _SAME_IN_HALF = 2e-5, 2.0**-7


class Known(NamedTuple):
    """A value before and after tuning. `readers` gives the file's nodes that do what its readers do.

    `keys` are the parameters that it is made from.
    """

    shape: Shape
    old: Callable[[], Array]
    new: Callable[[], Array]
    readers: Callable[[], Collection[Node]] = frozenset
    is_half: bool = False
    keys: tuple[str, ...] = ()


class Copies:
    """`placed` are the stored tensors that the port reads. `reached` has the keys that copies follow."""

    def __init__(self, solution: Solution, graph: FloatGraph, placed: Collection[str]) -> None:
        self._solution, self._placed = solution, set(placed)
        self._readers: dict[Value, set[Node]] = {}
        for op in graph.ops:
            for value in op.operands():
                if value.constant and value.weight.sources and value.weight.tensor.dtype.is_float:
                    self._readers.setdefault(value, set()).add(op.node)
        self.reached: set[str] = set()
        self._outline = cache(lambda known: _outline(known.old()))
        # Copies that were quantised apart, each with the entry that it should equal.
        self.ties: dict[Value, Entry] = {}
        for value, first in tied_copies(graph):
            if value.weight.sources[0] not in placed:
                self.ties[value] = first
            elif twin := next((v for v in self._readers if v.weight.sources == first.sources), None):
                for form in (
                    orders(value.weight, twin.weight.tensor.shape) if first.sources[0] not in placed else ()
                ):
                    self.ties.setdefault(twin, form)

    def spread(self, traced: Iterable[Known], in_part: Collection[str]) -> None:
        """For the tensors of which the port may have read only some elements, as of a table spread out.

        `traced` are the values of the user's model.
        """
        known = _by_size(traced)
        for value in self._readers:
            sources = value.weight.sources
            if self._placed.issuperset(sources) and any(name in in_part for name in sources):
                goal = self._goal(value, known.get(value.weight.tensor.size, ()), is_loose=False)
                solving.meet(self._solution, filter(None, [goal]), loosely=True)

    def follow(self, traced: Iterable[Known], followed: Collection[str]) -> list[str]:
        """For the tensors that are neither placed nor `followed` already. Gives those that changed."""
        solution, settled = self._solution, {*self._placed, *followed}
        whole = [value.weight for value in self._readers if settled.issuperset(value.weight.sources)]
        stored = (
            Known(
                e.tensor.shape,
                partial(floats, e),
                partial(self._now, e),
                is_half=_is_half(e, solution),
            )
            for e in whole
            if e.tensor.size > 1
        )
        tiers = [_by_size(traced), _by_size(stored)]
        goals = [
            Goal(v.weight.sources[0], v.weight, solution.unrounded(first)) for v, first in self.ties.items()
        ]
        for value in self._readers:
            if value not in self.ties and not settled.issuperset(value.weight.sources):
                found = (
                    self._goal(value, tier.get(value.weight.tensor.size, ()), is_loose=True) for tier in tiers
                )
                goals += islice(filter(None, found), 1)
        for goal in goals:
            solving.meet(solution, [goal], loosely=True)
        return [name for name in solution.new if name not in settled]

    def _now(self, entry: Entry) -> Array:
        return floats(entry._replace(tensor=self._solution.unrounded(entry)))

    def _goal(self, value: Value, candidates: Sequence[Known], is_loose: bool) -> Goal | None:
        if not candidates:
            return None
        entry = value.weight
        old = floats(entry)
        is_uniform, is_half = (old == old.flat[0]).all(), _is_half(entry, self._solution)
        own = _outline(old)
        found = [
            (known, *match)
            for known in candidates
            if (match := self._match(entry, own, known, _SAME_IN_HALF if is_half or known.is_half else _SAME))
            and (match[1] == 1 or not is_uniform)
        ]
        if all(np.array_equal(known.old(), known.new()) for known, _, _ in found):
            return None
        if is_uniform or not _agree(found):
            # Equal values prove nothing here, so the place in the graph must tell.
            found = [each for each in found if not self._readers[value].isdisjoint(each[0].readers())]
            if (not found and is_uniform) or not is_loose:
                return None
            if not found or not _agree(found):
                name = entry.sources[0]
                raise Unfit(
                    f"{name!r} equals several tensors that now differ, and nothing shows which it stands for"
                )
        known, form, factor = found[0]
        self.reached.update(key for each, _, _ in found for key in each.keys)
        wanted = known.new() if factor == 1 else known.new() * np.float32(factor)
        return Goal(entry.sources[0], form, as_tensor(wanted))

    def _match(self, entry: Entry, own: Array, known: Known, tolerance: float) -> tuple[Entry, float] | None:
        """The constant in the known value's axis order, and the number that it is a multiple of it by."""
        theirs = self._outline(known)
        factors = [1.0]
        if entry.tensor.size >= _SHORTEST_SCALED and own[0] and theirs[0]:
            factors += [own[0] / theirs[0], -own[0] / theirs[0]]
        for factor in factors:
            scaled = [theirs[0] * abs(factor), *sorted(theirs[1:] * factor)]
            if np.allclose(own, scaled, 2 * tolerance, 0):
                old = known.old() * np.float32(factor)
                for form in orders(entry, known.shape):
                    if np.allclose(floats(form), old, tolerance, tolerance * min(own[0], 1) / 8):
                        return form, factor
        return None


def _agree(found: Sequence[tuple[Known, Entry, float]]) -> bool:
    """Whether all would give the constant the same values. Their axis orders may differ."""

    def pairs() -> Iterator[Array]:
        for known, _, factor in found:
            old, new = known.old().ravel() * factor, known.new().ravel() * factor
            yield new[np.lexsort((new, old))] if len(found) > 1 else new

    every = pairs()
    first = next(every)
    return all(np.allclose(other, first, 1e-4, 1e-6 * np.abs(first).max()) for other in every)


def _by_size(values: Iterable[Known]) -> dict[int, list[Known]]:
    found: dict[int, list[Known]] = {}
    for known in values:
        found.setdefault(int(np.prod(known.shape)), []).append(known)
    found.pop(0, None)
    return found


def _outline(array: Array) -> Array:
    """The mean magnitude and the extremes, which no order of the elements changes."""
    finite = array[np.isfinite(array)] if not np.isfinite(array).all() else array
    return np.array(
        [np.abs(finite).mean(dtype=np.float64), finite.min(), finite.max()] if finite.size else [0.0] * 3
    )


def _is_half(entry: Entry, solution: Solution) -> bool:
    return any(solution.model.tensors[name].dtype.name in ("float16", "bfloat16") for name in entry.sources)
