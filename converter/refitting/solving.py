"""Finds the stored tensors that meet the goals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from converter.refitting.comparing import are_same
from converter.refitting.goals import Fold, Goal, Unfit, is_met
from converter.refitting.solution import Solution
from converter.refitting.streaming import streamed
from converter.tensor import Tensor, ops

Group: TypeAlias = list[Goal | Fold]


def meet(solution: Solution, goals: Iterable[Goal | Fold], loosely: bool = False) -> None:
    """Raises Unfit. Goals that are met `loosely` change nothing that is right but for rounding."""
    refusals = []
    for group in _groups(goals):
        try:
            if not _stream(solution, group):
                from converter.refitting.fitting import fit_group

                fit_group(solution, group, loosely)
        except Unfit as refusal:
            refusals.append(refusal)
    if refusals:
        problems = (problem for refusal in refusals for problem in refusal.problems)
        raise Unfit(*problems, sources=(name for refusal in refusals for name in refusal.sources))


def _stream(solution: Solution, group: Group) -> bool:
    """False if the goals need a tensor in memory."""
    goals = [goal for goal in group if isinstance(goal, Goal)]
    if any(name in solution.new for goal in group for name in goal.entry.sources):
        return False
    if len(goals) == len(group) and all(map(is_met, goals)):
        return True
    if (found := streamed(group, solution.model.tensors)) is None:
        return False
    key = group[0].key
    for name, tensor in found.items():
        old = solution.model.tensors[name]
        tensor = _stored_as(old, tensor, key)
        if len(found) == len(group) == 1 or not are_same(old, tensor):
            solution.new[name] = tensor
    return True


def _stored_as(old: Tensor, tensor: Tensor, key: str) -> Tensor:
    """Reading the result fails on a value that the type cannot hold."""
    try:
        result = ops.cast(tensor, old.dtype)
    except ValueError as error:
        raise Unfit(f"{key!r}: {error}") from error
    if result is not tensor:
        result.name = key
    return result


def _groups(goals: Iterable[Goal | Fold]) -> Iterator[Group]:
    """Goals that share a stored tensor, even by way of others, come together and in their order."""
    listed: Sequence[Goal | Fold] = list(goals)
    readers: dict[str, list[int]] = {}
    for number, goal in enumerate(listed):
        for name in goal.entry.sources:
            readers.setdefault(name, []).append(number)
    seen = set()
    for first in (number for number in range(len(listed)) if number not in seen):
        members = [first]
        seen.add(first)
        for member in members:
            for other in (n for name in listed[member].entry.sources for n in readers.pop(name, ())):
                if other not in seen:
                    seen.add(other)
                    members.append(other)
        yield [listed[number] for number in sorted(members)]
