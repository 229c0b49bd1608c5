"""Finds the stored tensors that meet the goals."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from converter.reader import Model
from converter.refitting.comparing import are_same, is_uniform
from converter.refitting.goals import Fold, Goal, Unfit, is_met
from converter.refitting.parting import Parted
from converter.refitting.spool import Spool
from converter.refitting.streaming import streamed
from converter.tensor import Entry, Tensor, ops

if TYPE_CHECKING:
    from converter.refitting.undoing import Quantised

Group: TypeAlias = list[Goal | Fold]


class Solution:
    """`new` has the stored tensors that changed. `quantised` has the weights that were quantised again, as
    they were before that, and `errors` what it cost each of them, by its codes' name.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.new: dict[str, Tensor] = {}
        self.tensors = ChainMap(self.new, model.tensors)
        self.quantised: dict[Hashable, Quantised] = {}
        self.errors: dict[str, float] = {}
        self.spool = Spool()

    def meet(self, goals: Iterable[Goal | Fold], loosely: bool = False) -> None:
        """Raises Unfit. Goals that are met `loosely` change nothing that is right but for rounding."""
        refusals = []
        for group in _groups(goals):
            try:
                if not self._stream(group):
                    from converter.refitting.fitting import fit_group

                    fit_group(self, group, loosely)
            except Unfit as refusal:
                refusals.append(refusal)
        if refusals:
            problems = (problem for refusal in refusals for problem in refusal.problems)
            raise Unfit(*problems, sources=(name for refusal in refusals for name in refusal.sources))

    def follow_families(self, parted: Parted, placed: Collection[str]) -> list[str]:
        """The readers of one tensor that no key speaks for go with the others, if those agree.

        That is not so for a tensor of one value, which may have been merged with a mere constant.
        """
        followed: list[str] = []
        for original, family in parted.families().items():
            leaders = [name for name in family if name in placed]
            if len(leaders) < len(family) and not is_uniform(self.model.tensors[original]):
                followed += (name for name in family if name not in placed and self.follow(name, leaders))
        return followed

    def follow(self, name: str, leaders: Sequence[str]) -> bool:
        """Gives a copy the values of these others of its family. False unless they agree."""
        if not leaders or not all(are_same(self.tensors[leaders[0]], self.tensors[each]) for each in leaders):
            return False
        if leaders[0] in self.new:
            self.new[name] = self.new[leaders[0]]
        return True

    def unrounded(self, entry: Entry) -> Tensor:
        """What the entry gives now, but for the rounding of quantisation."""
        from converter.refitting.undoing import Fitter

        return Fitter(self.tensors, self.quantised).forward(entry).tensor

    def _stream(self, group: Group) -> bool:
        """False if the goals need a tensor in memory."""
        goals = [goal for goal in group if isinstance(goal, Goal)]
        if any(name in self.new for goal in group for name in goal.entry.sources):
            return False
        if len(goals) == len(group) and all(map(is_met, goals)):
            return True
        if (found := streamed(group, self.model.tensors)) is None:
            return False
        key = group[0].key
        for name, tensor in found.items():
            old = self.model.tensors[name]
            tensor = _stored_as(old, tensor, key)
            if len(found) == len(group) == 1 or not are_same(old, tensor):
                self.new[name] = tensor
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
