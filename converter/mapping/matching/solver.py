"""Weighs the kinds of evidence against each other, and stops unless they leave one answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from converter.errors import MatchError
from converter.mapping.matching import by_calls, refusals
from converter.mapping.matching.bits import mask_of
from converter.mapping.matching.by_structure import BY_NUMBERS, BY_SHAPES_ALONE, StructureMatcher
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.evidence import Evidence
from converter.mapping.matching.neighbours import settled_by_neighbours
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Pairing, Solution, TooManyChoices
from converter.mapping.matching.sources import Source
from converter.mapping.target import Call

# Given the mask of the destinations that each source is allowed.
Search: TypeAlias = Callable[[Sequence[int]], Solution | None]


class Pair(NamedTuple):
    source: Source
    destination: Destination
    evidence: str


def solve(problem: Problem, pins: Mapping[int, int], calls: Sequence[Call] | None) -> list[Pair]:
    """`pins` are the pairings that the config settles."""
    return _Solver(problem, pins, calls).pairs()


class _Solver:
    def __init__(self, problem: Problem, pins: Mapping[int, int], calls: Sequence[Call] | None) -> None:
        self._problem = problem
        self._pins = pins
        self._has_run = calls is not None
        self._order = by_calls.call_order(problem, calls) if calls else []
        self._evidence = Evidence(problem)
        self._allowed = _pinned(self._evidence.allowed(), pins)
        same_name = self._evidence.same_name.items()
        self._names = {at: index for at, index in same_name if self._allowed[at] >> index & 1}

    def pairs(self) -> list[Pair]:
        problem = self._problem
        if refusals.counts_agree(problem, self._allowed):
            for method, search, names in self._attempts():
                if (pairs := self._attempt(method, search, names)) is not None:
                    return pairs
        raise MatchError(*refusals.leftovers(problem, self._allowed, {**self._names, **self._pins}))

    def _attempt(self, method: str, search: Search, names: Mapping[int, int]) -> list[Pair] | None:
        """None if the sides do not fit this way. Raises MatchError if they fit in several."""
        problem = self._problem
        allowed = _pinned(self._allowed, names)
        try:
            solution = search(allowed)
        except TooManyChoices:
            raise MatchError(*refusals.open_choices(problem, allowed)) from None
        if solution is None:
            return None
        hinted = settled_by_neighbours(problem, solution) if any(refusals.ties(problem, solution)) else {}
        if hinted:
            narrowed = search(_pinned(allowed, hinted))
            # Neighbours only choose among the cheapest answers.
            if narrowed and narrowed.cost <= solution.cost:
                solution = narrowed
        if names and len(names) < len(solution.chosen) // 2:
            # A few equal names can be a coincidence. If the structure speaks against them, it is a tie.
            with suppress(TooManyChoices):
                unnamed = search(self._allowed)
                if unnamed and unnamed.cost < solution.cost:
                    solution.possible.update(unnamed.possible)
        if ties := list(refusals.ties(problem, solution)):
            raise MatchError(*ties)
        settled = {
            **dict.fromkeys(hinted, "named like the layer next to it"),
            **dict.fromkeys(names, "same name"),
            **dict.fromkeys(self._pins, "set by the config"),
        }
        pairs = []
        for at, index, _ in sorted(solution.chosen):
            why = settled.get(at) or self._why(at, index, method)
            pairs.append(Pair(problem.sources[at], problem.destinations[index], why))
        return pairs

    def _attempts(self) -> Iterator[tuple[str, Search, Mapping[int, int]]]:
        """Each kind of order is tried with the equal names first. They lose only if it rules them out."""
        for method, searches in self._methods():
            for names in [self._names, {}] if self._names else [{}]:
                yield from ((method, search, names) for search in searches)

    def _methods(self) -> Iterator[tuple[str, list[Search]]]:
        problem = self._problem
        everything = range(len(problem.destinations))
        if len(self._order) == len(everything):
            search = partial(by_calls.solve, problem, self._evidence, self._order)
            yield "the order of calls", [search, partial(self._beside_pins, search)]
        by_definition = bool(problem.target.modules) and not self._has_run
        matcher = StructureMatcher(
            problem, self._evidence, self._allowed, everything if by_definition else self._order
        )
        method = "its place in the module tree" + (" and in definition order" if by_definition else "")
        for family in (BY_NUMBERS, BY_SHAPES_ALONE):
            yield method, [partial(matcher.solve, assumptions=assumptions) for assumptions in family]

    def _beside_pins(self, search: Search, allowed: Sequence[int]) -> Solution | None:
        """The config may override the order. Then the rest is matched as if its layers were not there."""
        pins, problem = self._pins, self._problem
        owing = (at for at in pins if problem.owes_norm(problem.sources[at], problem.destinations[pins[at]]))
        if not pins or any(at + 1 not in pins for at in owing):
            return None
        rest = search([0 if at in pins else mask for at, mask in enumerate(allowed)])
        if rest:
            rest.chosen.extend(map(Pairing, pins, pins.values()))
        return rest

    def _why(self, at: int, index: int, method: str) -> str:
        first = "the only one of its kind and shape" if self._problem.fits[at] == 1 << index else method
        return "; ".join([first, *self._evidence.reasons(at, index)])


def _pinned(allowed: Sequence[int], pins: Mapping[int, int]) -> list[int]:
    free = ~mask_of(pins.values())
    return [1 << pins[at] if at in pins else mask & free for at, mask in enumerate(allowed)]
