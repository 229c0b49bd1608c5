"""What the target's module tree says about order: numbered siblings, telling words, whole modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from converter.mapping.matching import vocabulary
from converter.mapping.matching.bits import members
from converter.mapping.matching.destinations import Destination


class Branch:
    """A module. `mask` holds the destinations in it."""

    def __init__(self) -> None:
        self.children: dict[str, Branch] = {}
        self.mask = 0

    def walk(self) -> Iterator[Branch]:
        stack = [self]
        while stack:
            yield (branch := stack.pop())
            stack += branch.children.values()

    @property
    def is_list(self) -> bool:
        return all(name.isdecimal() for name in self.children)

    def families(self) -> list[Family]:
        """Siblings whose names differ only in their numbers, in ascending order."""
        by_stem: dict[tuple[str, ...], list[tuple[tuple[int, ...], Branch]]] = {}
        for name, child in self.children.items():
            stem, numbers = vocabulary.numbering(name)
            if numbers:
                by_stem.setdefault(stem, []).append((numbers, child))
        return [
            tuple(child for _, child in sorted(family, key=lambda item: item[0]))
            for family in by_stem.values()
            if len(family) > 1
        ]


Family: TypeAlias = tuple[Branch, ...]


class Hierarchy:
    def __init__(self, destinations: Sequence[Destination]) -> None:
        self._destinations = destinations
        self.root = Branch()
        self.lineage: list[list[Branch]] = []
        paths = [destination.segments for destination in destinations]
        parents = {tuple(path[:-1]) for path in paths}
        for index, path in enumerate(paths):
            lineage = [self.root]
            # Keras numbers `dense`, `dense_1`, `dense_2`: the first has no number of its own.
            for segment in [*path, "0"] if tuple(path) in parents else path:
                lineage.append(lineage[-1].children.setdefault(segment, Branch()))
            for branch in lineage:
                branch.mask |= 1 << index
            self.lineage.append(lineage)
        self.families = [
            family
            for branch in self.root.walk()
            for family in branch.families()
            if branch.is_list or not self._may_be_zipped(family)
        ]
        self._numbers = [[bool(vocabulary.numbering(segment)[1]) for segment in path] for path in paths]
        repeated = {branch for branch in self.root.walk() if self._repeats_a_block(branch)}
        self._stacks = [
            [(depth, branch.mask) for depth, branch in enumerate(lineage) if branch in repeated]
            for lineage in self.lineage
        ]

    def _are_alike(self, modules: Iterable[Branch]) -> bool:
        first, *others = modules
        contents = self.contents(first)
        return all(self.contents(other) == contents for other in others)

    def _may_be_zipped(self, family: Family) -> bool:
        """Equal lists such as `convs1` and `convs2` run one after the other, or else item by item."""
        items = [item for child in family for item in child.children.values()]
        numbers = set(map(str, range(len(family[0].children))))
        are_lists = len(numbers) > 1 and all(child.children.keys() == numbers for child in family)
        return are_lists and self._are_alike(items)

    def _repeats_a_block(self, branch: Branch) -> bool:
        blocks = branch.children.values()
        is_stack = branch.is_list and len(blocks) > 1 and all(len(block.children) > 1 for block in blocks)
        return is_stack and self._are_alike(blocks)

    def interrupts(self, index: int, last: int, free: int) -> bool:
        """Whether a layer with no number of its own would come between two blocks of a stack."""
        return any(
            stack & free
            and not stack >> index & 1
            and sum(self._numbers[index]) <= sum(self._numbers[last][:depth])
            for depth, stack in self._stacks[last]
        )

    def contents(self, branch: Branch) -> Counter[object]:
        return Counter(self._destinations[index].forms[0] for index in members(branch.mask))

    def enclosures(self, lists_too: bool) -> list[list[int]]:
        """For each destination, the modules around it that run from start to end, the innermost first.

        A list of like things may well be interleaved with another, as `convs[i]` is with `norms[i]`.
        """
        whole = set()
        for branch in self.root.walk():
            if len(branch.children) > 1 and (not branch.is_list or (lists_too and self._is_mixed(branch))):
                whole.add(branch)
        return [
            [branch.mask for branch in reversed(lineage[1:]) if branch in whole] for lineage in self.lineage
        ]

    def _is_mixed(self, branch: Branch) -> bool:
        def outline(child: Branch) -> tuple[int, ...]:
            forms = (self._destinations[index].forms[0] for index in members(child.mask))
            return tuple(sorted(max(len(shape) for _, shape in form) for form in forms))

        return len(set(map(outline, branch.children.values()))) > 1

    def expected_before(self) -> list[int]:
        """For each destination, those that the words in their names put earlier."""
        before = [0] * len(self._destinations)
        for branch in self.root.walk():
            ranked = [(child, vocabulary.ranks(name)) for name, child in branch.children.items()]
            at_rank: dict[tuple[int, int], int] = {}
            for child, ranks in ranked:
                for key in ((scale, rank) for scale, rank in enumerate(ranks) if rank is not None):
                    at_rank[key] = at_rank.get(key, 0) | child.mask
            for child, ranks in ranked:
                earlier = later = 0
                for (scale, rank), mask in at_rank.items():
                    own = ranks[scale]
                    if own is None:
                        continue
                    if rank < own:
                        earlier |= mask
                    elif rank > own:
                        later |= mask
                if only_earlier := earlier & ~later:
                    for index in members(child.mask):
                        before[index] |= only_earlier
        return before

    def parting(self, first: int, second: int) -> tuple[Branch, Branch] | None:
        """The two sibling modules in which two destinations lie."""
        return next(
            (pair for pair in zip(self.lineage[first], self.lineage[second]) if pair[0] is not pair[1]), None
        )
