"""Finds the blocks of operations that follow one another with only their weights changed."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from converter.graph.values import Op, Value

# A block's first operation may recur inside the block this often. The bound keeps the time linear.
_MOST_PERIODS = 96
_FEWEST_SAVED = 4
_BASE, _MODULUS = 1_000_003, (1 << 61) - 1


class Repeat(NamedTuple):
    """`times` blocks of `length` operations each, from position `start` on."""

    start: int
    length: int
    times: int

    @property
    def saved(self) -> int:
        return self.length * (self.times - 1)


def runs(ops: Sequence[Op], signature: Callable[[Op], Hashable]) -> Iterator[Repeat]:
    """Covers the operations in order. One that repeats nothing is a run of one.

    Blocks are alike if their operations have equal signatures, and are wired alike.
    """
    search, start = _Search(ops, signature), 0
    while start < len(ops):
        run = search.best_from(start)
        yield run
        start += run.length * run.times


class _Search:
    def __init__(self, ops: Sequence[Op], signature: Callable[[Op], Hashable]) -> None:
        self._ops = ops
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(signature(op), len(numbers) + 1) for op in ops]
        self._places: dict[int, list[int]] = {}
        for at, kind in enumerate(self._kinds):
            self._places.setdefault(kind, []).append(at)
        self._made = {value: (at, slot) for at, op in enumerate(ops) for slot, value in enumerate(op.outputs)}
        self._sums = list(
            accumulate(self._kinds, lambda total, kind: (total * _BASE + kind) % _MODULUS, initial=0)
        )
        self._powers = list(accumulate(self._kinds, lambda power, _: power * _BASE % _MODULUS, initial=1))

    def best_from(self, start: int) -> Repeat:
        best, places = Repeat(start, 1, 1), self._places[self._kinds[start]]
        first = bisect_right(places, start)
        for length in (place - start for place in places[first : first + _MOST_PERIODS]):
            # A multiple of a block that already fits can only cover less.
            if best.times > 1 and not length % best.length and length * 2 <= best.length * best.times:
                continue
            run = Repeat(start, length, 1)
            while self._goes_on(run):
                run = run._replace(times=run.times + 1)
            if run.saved >= _FEWEST_SAVED and run.saved > best.saved:
                best = run
        return best

    def _goes_on(self, run: Repeat) -> bool:
        later = run.start + run.length * run.times
        if later + run.length > len(self._ops) or self._hash(run.start, run.length) != self._hash(
            later, run.length
        ):
            return False
        return all(
            self._kinds[at] == self._kinds[at - run.length]
            and all(
                self._correspond(earlier, value, run)
                for earlier, value in zip(
                    self._ops[at - run.length].inputs, self._ops[at].inputs, strict=True
                )
            )
            for at in range(later, later + run.length)
        )

    def _hash(self, start: int, length: int) -> int:
        return (self._sums[start + length] - self._sums[start] * self._powers[length]) % _MODULUS

    def _correspond(self, earlier: Value, later: Value, run: Repeat) -> bool:
        """Each block reads a value from its own place, from the block before it, or from outside the run."""
        (before, slot), (after, later_slot) = (self._made.get(value, (-1, 0)) for value in (earlier, later))
        if before >= run.start:
            return (before + run.length, slot) == (after, later_slot)
        return after < run.start or (run.times == 1 and after < run.start + run.length)
