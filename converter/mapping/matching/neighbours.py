"""Breaks ties by the company that a layer keeps: `reduce5x5` is the one that feeds `conv5x5`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from converter.mapping.matching import vocabulary
from converter.mapping.matching.ancestry import nearest
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Solution


def settled_by_neighbours(problem: Problem, solution: Solution) -> dict[int, int]:
    """The tied sources for which just one destination shares a telling word with a settled neighbour."""
    options: dict[int, list[Destination]] = {}
    for at, index in {pairing[:2] for pairing in solution.possible}:
        options.setdefault(at, []).append(problem.destinations[index])
    ancestors = [source.ancestors for source in problem.sources]
    neighbours: dict[int, list[Destination]] = {}
    for source in problem.sources:
        for parent in (problem.sources[at] for at in nearest(source.ancestors, ancestors)):
            ends = source.index, (parent.folded_into or parent).index
            for one, other in (ends, ends[::-1]):
                if len(options.get(other, ())) == 1:
                    neighbours.setdefault(one, []).extend(options[other])
    found: dict[int, int] = {}
    for at, choices in options.items():
        if len(choices) > 1 and not problem.sources[at].folded_into:
            favoured = _named_alike(choices, neighbours.get(at, ()))
            if len(favoured) == 1:
                found[at] = favoured[0].index
    claims = Counter(found.values())
    return {at: index for at, index in found.items() if claims[index] == 1}


def _named_alike(choices: Sequence[Destination], neighbours: Sequence[Destination]) -> list[Destination]:
    """Only neighbours in the choices' own module count, and only words that tell the choices apart."""
    depth = min(_shared_depth(choices[0], choice) for choice in choices)
    nearby = [other for other in neighbours if _shared_depth(choices[0], other) >= depth]
    uses = Counter(word for choice in choices for word in _words(choice))
    # A layer that borders on a module need not be in it. So its name counts only between peers.
    are_peers = len({len(choice.segments) for choice in choices}) == 1

    def in_common(choice: Destination, other: Destination) -> set[str]:
        start = 0 if are_peers else _shared_depth(choice, other)
        return _words(choice, start) & _words(other, start)

    return [
        choice
        for choice in choices
        if any(uses[word] == 1 for other in nearby for word in in_common(choice, other))
    ]


def _shared_depth(one: Destination, other: Destination) -> int:
    return len(list(takewhile(bool, map(eq, one.segments, other.segments))))


def _words(destination: Destination, depth: int = 0) -> set[str]:
    tag = vocabulary.tag(".".join(destination.segments[depth:]))
    return {token for token in tag if not token.isdecimal()}
