"""Breaks ties by the company that a layer keeps: `reduce5x5` is the one that feeds `conv5x5`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from converter.mapping.matching import vocabulary
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.problem import Problem, nearest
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
    found = {}
    for at, choices in options.items():
        if len(choices) > 1 and not problem.sources[at].folded_into:
            favoured = _named_alike(choices, neighbours.get(at, ()))
            found |= {at: favoured[0].index} if len(favoured) == 1 else {}
    claims = Counter(found.values())
    return {at: index for at, index in found.items() if claims[index] == 1}


def _named_alike(choices: Sequence[Destination], neighbours: Sequence[Destination]) -> list[Destination]:
    """Only neighbours in the choices' own module count, and only words that tell the choices apart."""
    levels = zip(*(choice.segments for choice in choices))
    module = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    nearby = {
        word for other in neighbours if other.segments[: len(module)] == module for word in _words(other)
    }
    uses = Counter(word for choice in choices for word in _words(choice))
    return [choice for choice in choices if any(uses[word] == 1 for word in _words(choice) & nearby)]


def _words(destination: Destination) -> set[str]:
    return {token for token in vocabulary.tag(destination.path) if not token.isdecimal()}
