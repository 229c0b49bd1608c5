"""Weighs the kinds of evidence against each other, and stops unless they leave one answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from converter.errors import MatchError
from converter.mapping.matching import by_calls, refusals
from converter.mapping.matching.bits import mask_of
from converter.mapping.matching.by_structure import ASSUMPTIONS, StructureMatcher
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.evidence import Evidence
from converter.mapping.matching.neighbours import settled_by_neighbours
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Pairing, Solution, TooManyChoices
from converter.mapping.matching.sources import Source
from converter.mapping.target import Call


class Pair(NamedTuple):
    source: Source
    destination: Destination
    evidence: str


def solve(problem: Problem, pins: Mapping[int, int], calls: Sequence[Call] | None) -> list[Pair]:
    """`pins` are the pairings that the config settles."""
    order = by_calls.call_order(problem, calls) if calls else []
    evidence = Evidence(problem)
    allowed = _pinned(evidence.allowed(), pins)
    free = ~mask_of(pins.values())
    names = {at: index for at, index in evidence.same_name.items() if (allowed[at] & free) >> index & 1}
    if not refusals.counts_agree(problem, allowed):
        raise MatchError(*refusals.leftovers(problem, allowed, names | dict(pins)))
    for method, search in _methods(problem, evidence, order, calls is not None):
        try:
            solution = _with_and_without_names(search, allowed, names) or _beside_pins(
                search, problem, allowed, names, pins
            )
        except TooManyChoices:
            raise MatchError(*refusals.open_choices(problem, _pinned(allowed, names))) from None
        if solution is None:
            continue
        hinted: dict[int, int] = {}
        if any(refusals.ties(problem, solution)) and (hinted := settled_by_neighbours(problem, solution)):
            solution = _with_and_without_names(search, _pinned(allowed, hinted), names) or solution
        if ties := list(refusals.ties(problem, solution)):
            raise MatchError(*ties)
        pairs = []
        for at, index, _ in sorted(solution.chosen):
            source = problem.sources[at]
            if pins.get(at) == index or names.get(at) == index:
                reasons = ["set by the config" if at in pins else "same name"]
            elif at in hinted:
                reasons = ["named like the layer next to it"]
            else:
                reasons = [
                    "the only one of its kind and shape" if problem.fits[at] == 1 << index else method,
                    *evidence.reasons(at, index),
                ]
            pairs.append(Pair(source, problem.destinations[index], "; ".join(reasons)))
        return pairs
    raise MatchError(*refusals.leftovers(problem, allowed, names | dict(pins)))


def _methods(
    problem: Problem, evidence: Evidence, order: Sequence[int], has_run: bool
) -> Iterator[tuple[str, Callable[[Sequence[int]], Solution | None]]]:
    everything = range(len(problem.destinations))
    if len(order) == len(everything):
        yield "the order of calls", partial(by_calls.solve, problem, evidence, order)
    is_live = bool(problem.target.modules)
    matcher = StructureMatcher(problem, evidence, order if has_run or not is_live else everything)
    method = "its place in the module tree" + (" and in definition order" if is_live and not has_run else "")
    for assumptions in ASSUMPTIONS:
        yield method, partial(matcher.solve, assumptions=assumptions)


def _with_and_without_names(
    search: Callable[[Sequence[int]], Solution | None], allowed: Sequence[int], names: Mapping[int, int]
) -> Solution | None:
    """Equal names can be a coincidence: they lose if the order forbids them, and tie if it only disagrees."""
    named = search(_pinned(allowed, names)) if names else None
    if named is None:
        return search(allowed)
    if len(names) < len(named.chosen) // 2:
        with suppress(TooManyChoices):
            if (unnamed := search(allowed)) and unnamed.cost < named.cost:
                named.possible.update(unnamed.possible)
    return named


def _beside_pins(
    search: Callable[[Sequence[int]], Solution | None],
    problem: Problem,
    allowed: Sequence[int],
    names: Mapping[int, int],
    pins: Mapping[int, int],
) -> Solution | None:
    """The config may override the order. Then the rest is matched as if its layers were not there."""
    hosts = {at for at in pins if problem.sources[at].folded_into is None}
    if not hosts or any(
        problem.owes_norm(problem.sources[at], problem.destinations[pins[at]]) and at + 1 not in pins
        for at in hosts
    ):
        return None
    rest = _with_and_without_names(
        search, [0 if at in pins else mask for at, mask in enumerate(allowed)], names
    )
    if rest:
        rest.chosen.extend(map(Pairing, pins, pins.values()))
    return rest


def _pinned(allowed: Sequence[int], pins: Mapping[int, int]) -> list[int]:
    free = ~mask_of(pins.values())
    return [1 << pins[at] if at in pins else mask & free for at, mask in enumerate(allowed)]
