"""Finds every cheapest way through a sequence of choices, so that a tie is never mistaken for an answer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

State = TypeVar("State", bound=Hashable)

_MOST_STATES = 4000
_MOVES_PER_STEP, _SPARE_MOVES = 40, 200_000


class Pairing(NamedTuple):
    """`matters` is false for a restored batch norm that changes nothing, wherever it came from."""

    source: int
    destination: int
    matters: bool = True


class Solution(NamedTuple):
    """`chosen` is one cheapest answer, and `possible` holds the pairings of them all."""

    cost: int
    chosen: list[Pairing]
    possible: set[Pairing]


class TooManyChoices(Exception):
    """The evidence leaves so much open that it cannot be a match."""


def cheapest(
    steps: int,
    start: State,
    moves: Callable[[int, State], Iterable[tuple[int, State, Pairing | None]]],
    is_complete: Callable[[State], bool],
) -> Solution | None:
    costs = {start: 0}
    history: list[dict[State, list[tuple[State, Pairing | None]]]] = []
    budget = _SPARE_MOVES + _MOVES_PER_STEP * steps
    for step in range(steps):
        reached: dict[State, int] = {}
        ways: dict[State, list[tuple[State, Pairing | None]]] = {}
        for state, so_far in costs.items():
            for cost, after, pairing in moves(step, state):
                budget -= 1
                total = so_far + cost
                if after not in reached or total < reached[after]:
                    reached[after], ways[after] = total, [(state, pairing)]
                elif total == reached[after]:
                    ways[after].append((state, pairing))
            if budget < 0 or len(reached) > _MOST_STATES:
                raise TooManyChoices
        costs = reached
        history.append(ways)
    costs = {state: cost for state, cost in costs.items() if is_complete(state)}
    if not costs:
        return None
    best = min(costs.values())
    states = [state for state, cost in costs.items() if cost == best]
    solution = Solution(best, [], set())
    for ways in reversed(history):
        arrivals = [way for state in states for way in ways[state]]
        solution.chosen.extend(filter(None, [arrivals[0][1]]))
        solution.possible.update(pairing for _, pairing in arrivals if pairing)
        states = list(dict.fromkeys(state for state, _ in arrivals))
    return solution


def best_of(solutions: Iterable[Solution | None]) -> Solution | None:
    found = sorted(filter(None, solutions), key=lambda solution: solution.cost)
    for other in found[1:]:
        if other.cost == found[0].cost:
            found[0].possible.update(other.possible)
    return found[0] if found else None
