"""What the numbers in the target's names say about order, and when they say nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from converter.mapping.matching.bits import lowest, mask_of, members
from converter.mapping.matching.hierarchy import Branch, Family
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Pairing


class Precedence(NamedTuple):
    """For each destination, the masks of those that must be filled `before` it and `after` it.

    `deviations` counts the families that do not count upwards.
    """

    before: dict[int, int]
    after: dict[int, int]
    deviations: int = 0


class Numbering:
    def __init__(
        self,
        problem: Problem,
        families: Sequence[Family],
        certain: Sequence[int],
        same_name: Mapping[int, int],
    ) -> None:
        """`certain` is what each source is allowed before names count."""
        self._problem = problem
        self._families = families
        self._certain = certain
        self._same_name = same_name

    def precedence(
        self, order: Sequence[int], allowed: Sequence[int], downwards: Collection[Family] = ()
    ) -> Precedence:
        """Siblings count upwards, unless their shapes or their equal names show otherwise.

        Their numbers mean nothing if the config goes against them, or if names place all their layers.
        """
        by_shape, by_config, by_name = (
            _Reach(order, masks) for masks in (self._problem.fits, self._certain, allowed)
        )
        named = mask_of(index for at, index in self._same_name.items() if allowed[at] == 1 << index)
        before: dict[int, int] = {}
        after: dict[int, int] = {}
        deviations = 0
        for family in self._families:
            reach = by_name if all(child.mask & named for child in family) else by_shape
            expected = family[::-1] if family in downwards else family
            chosen = next(filter(reach.admits, (expected, expected[::-1])), ())
            deviations += chosen != expected
            if by_config.admits(chosen) and any(child.mask & ~named for child in family):
                _add_earlier(before, chosen)
                _add_earlier(after, chosen[::-1])
        return Precedence(before, after, deviations)

    def reversible(self, chosen: Sequence[Pairing]) -> set[Family]:
        """The families that pick up earlier results last to first, and those that take turns with them.

        People number such modules by their turn or by the result that they pick up, so neither is evidence.
        """
        holder = {index: self._problem.sources[at] for at, index, _ in chosen}
        turns: dict[Family, list[int]] = {}
        mirrors = self._mirrored_decoders()
        for family in self._families:
            inside = [[holder[index] for index in members(child.mask) if index in holder] for child in family]
            if not all(inside):
                continue
            steps = sorted(
                (
                    min(source.index for source in sources),
                    min(lowest(self._problem.dataflow.feeders(source.use)) for source in sources),
                )
                for sources in inside
            )
            turns[family] = [start for start, _ in steps]
            if all(first > second >= 0 for (_, first), (_, second) in pairwise(steps)):
                mirrors.append(family)
        companions = (
            family
            for mirror in mirrors
            for family in turns
            if mirror in turns
            and not _mask(family) & _mask(mirror)
            and _alternate(turns[family], turns[mirror])
        )
        return {*mirrors, *companions}

    def _mirrored_decoders(self) -> list[Family]:
        """A decoder with a layer for each of its encoder's may also have taken their numbers."""

        def main_families(side: str) -> list[Family]:
            whole = self._problem.with_role(side)
            inside = (family for family in self._families if not _mask(family) & ~whole)
            return [family for family in inside if 2 * _mask(family).bit_count() > whole.bit_count()]

        def sizes(family: Family) -> list[int]:
            return sorted(child.mask.bit_count() for child in family)

        encoders = [sizes(family) for family in main_families("encoder side")]
        return [family for family in main_families("decoder side") if sizes(family) in encoders]


def _mask(family: Family) -> int:
    return sum(child.mask for child in family)


def _alternate(ours: Sequence[int], theirs: Sequence[int]) -> bool:
    merged = sorted([*((turn, True) for turn in ours), *((turn, False) for turn in theirs)])
    return all(first != second for (_, first), (_, second) in pairwise(merged))


def _add_earlier(table: dict[int, int], modules: Sequence[Branch]) -> None:
    passed = 0
    for module in modules:
        if passed:
            for index in members(module.mask):
                table[index] = table.get(index, 0) | passed
        passed |= module.mask


class _Reach:
    """How early and how late each destination could be filled, in one order of the sources."""

    def __init__(self, order: Sequence[int], allowed: Sequence[int]) -> None:
        places = list(enumerate(allowed[at] for at in order))
        self._first, self._last = map(self._first_seen, (places, places[::-1]))

    @staticmethod
    def _first_seen(places: Sequence[tuple[int, int]]) -> dict[int, int]:
        found: dict[int, int] = {}
        seen = 0
        for place, mask in places:
            found |= dict.fromkeys(members(mask & ~seen), place)
            seen |= mask
        return found

    def admits(self, modules: Sequence[Branch]) -> bool:
        """Whether the modules could be filled one after the other."""
        reached = -1
        for module in modules:
            inside = [index for index in members(module.mask) if index in self._first]
            if any(self._last[index] <= reached for index in inside):
                return False
            reached = max([reached, *(self._first[index] for index in inside)])
        return True
