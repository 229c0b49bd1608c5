"""Matches when the target cannot be run: walks the model in execution order, through the target's tree."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from converter.graph import Value
from converter.layers.layer import NORMS
from converter.mapping.matching import vocabulary
from converter.mapping.matching.ancestry import nearest
from converter.mapping.matching.bits import lowest, mask_of, members, union
from converter.mapping.matching.evidence import Evidence
from converter.mapping.matching.hierarchy import Branch, Family, Hierarchy
from converter.mapping.matching.numbering import Numbering, Precedence
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Pairing, Solution, best_of, cheapest
from converter.mapping.matching.sources import Source

# Costs, on the scale of those in evidence.py.
_CUT_OFF_NORM = 4
_AGAINST_THE_WORDS = 3
_BETWEEN_REPEATED_BLOCKS = 2
_AGAINST_THE_NUMBERS = 1
_BESIDE_ITS_NORM = -2

# The free destinations, the last one filled, and whether that needs its folded norm.
_State = tuple[int, int, bool]


class Assumptions(NamedTuple):
    """What is taken for granted of the target's tree."""

    numbers_count: bool = True
    modules_stay_whole: bool = True
    lists_stay_whole: bool = True


# From the strongest to the weakest. The first under which the sides fit at all is used.
BY_NUMBERS = (Assumptions(), Assumptions(lists_stay_whole=False), Assumptions(modules_stay_whole=False))
BY_SHAPES_ALONE = (
    Assumptions(numbers_count=False),
    Assumptions(numbers_count=False, modules_stay_whole=False),
)


class StructureMatcher:
    def __init__(
        self, problem: Problem, evidence: Evidence, certain: Sequence[int], hinted_order: Sequence[int]
    ) -> None:
        """`certain` is what each source is allowed before names count. `hinted_order` is only likely."""
        self._problem = problem
        self._evidence = evidence
        self._tree = Hierarchy(problem.destinations)
        self._numbering = Numbering(problem, self._tree.families, certain, evidence.same_name)
        self._orders = _execution_orders(problem.sources)
        self._expected_before = self._tree.expected_before()
        earlier = 0
        for index in hinted_order:
            self._expected_before[index] |= earlier
            earlier |= 1 << index
        self._tags = [vocabulary.tag(destination.path) for destination in problem.destinations]

    def solve(self, allowed: Sequence[int], assumptions: Assumptions) -> Solution | None:
        """A source that is allowed nowhere, and a destination that none is allowed in, are left out."""
        solution = self._best(allowed, assumptions)
        if solution is None:
            return None
        if assumptions.numbers_count and (reversible := self._numbering.reversible(solution.chosen)):
            rival = self._best(allowed, assumptions, downwards=reversible)
            solution = best_of([solution, rival]) or solution
        solution.possible.update(self._parallel_swaps(solution.chosen, allowed))
        return solution

    def _best(
        self, allowed: Sequence[int], assumptions: Assumptions, downwards: Collection[Family] = ()
    ) -> Solution | None:
        enclosures = (
            self._tree.enclosures(assumptions.lists_stay_whole) if assumptions.modules_stay_whole else None
        )
        solutions = []
        for whole_order in self._orders:
            order = [index for index in whole_order if allowed[index]]
            precedence = Precedence({}, {})
            if assumptions.numbers_count:
                precedence = self._numbering.precedence(order, allowed, downwards)
            solutions.append(self._along(order, allowed, enclosures, precedence))
        return best_of(solutions)

    def _along(
        self,
        order: list[int],
        allowed: Sequence[int],
        enclosures: list[list[int]] | None,
        precedence: Precedence,
    ) -> Solution | None:
        problem, evidence = self._problem, self._evidence
        everything = union(set(allowed))
        needs, blocks, deviations = precedence

        def moves(step: int, state: _State) -> Iterator[tuple[int, _State, Pairing | None]]:
            free, last, owed = state
            source = problem.sources[order[step]]
            if owed and not source.folded_into:
                return
            if source.optional and not owed:
                yield 0, state, None
            around = enclosures[last] if enclosures and last >= 0 else ()
            choices = allowed[source.index] & free & next((mask for mask in around if mask & free), -1)
            while choices:
                index = lowest(choices)
                choices &= ~(blocks.get(index, 0) | 1 << index)
                if needs.get(index, 0) & free:
                    continue
                left = free & ~(1 << index)
                cost = evidence.cost(source.index, index) + self._cost_in_place(source, index, last, left)
                if "pre-norm" in source.roles and enclosures and enclosures[index]:
                    innermost = enclosures[index][0]
                    if not innermost & left:
                        cost += _CUT_OFF_NORM
                owes = problem.owes_norm(source, problem.destinations[index])
                yield cost, (left, index, owes), Pairing(source.index, index, owed or not source.folded_into)

        def is_complete(state: _State) -> bool:
            free, _, owed = state
            return not free and not owed

        solution = cheapest(len(order), (everything, -1, False), moves, is_complete)
        if solution is None:
            return None
        return solution._replace(cost=solution.cost + deviations * _AGAINST_THE_NUMBERS)

    def _cost_in_place(self, source: Source, index: int, last: int, free: int) -> int:
        cost = 0
        if self._expected_before[index] & free & self._problem.fits[source.index]:
            cost += _AGAINST_THE_WORDS
        if last >= 0 and self._tags[index] and self._tags[index] == self._tags[last]:
            cost += _BESIDE_ITS_NORM
        if last >= 0 and self._tree.interrupts(index, last, free):
            cost += _BETWEEN_REPEATED_BLOCKS
        return cost

    def _parallel_swaps(self, chosen: Sequence[Pairing], allowed: Sequence[int]) -> Iterator[Pairing]:
        """The order of two branches that do not depend on each other is an accident, and no evidence."""
        sources, cost = self._problem.sources, self._evidence.cost
        place = {pairing.source: pairing.destination for pairing in chosen}
        holder = {index: source for source, index in place.items()}
        # A norm right after a layer goes where that layer goes.
        outputs = {source.use.output for source in sources}
        leaders = mask_of(at for at in place if not _follows_a_layer(sources[at], outputs))
        for at in members(leaders):
            source, own = sources[at], place[at]
            if allowed[at] == 1 << own:
                continue
            parallel = leaders & ~(source.ancestors | source.descendants | 1 << at)
            for other in members(parallel):
                theirs = place[other]
                if not (allowed[at] >> theirs & allowed[other] >> own & 1):
                    continue
                parting = self._tree.parting(own, theirs)
                if cost(at, theirs) + cost(other, own) > cost(at, own) + cost(other, theirs):
                    continue
                if parting is None or self._are_twins(parting, holder):
                    yield Pairing(at, theirs)
                    yield Pairing(other, own)
                    break

    def _are_twins(self, modules: tuple[Branch, Branch], holder: dict[int, int]) -> bool:
        ours, theirs = (
            [holder[index] for index in members(module.mask) if index in holder] for module in modules
        )
        others = mask_of(theirs)
        sources = self._problem.sources
        if any((sources[at].ancestors | sources[at].descendants) & others for at in ours):
            return False
        return self._tree.contents(modules[0]) == self._tree.contents(modules[1])


def _follows_a_layer(source: Source, layer_outputs: Collection[Value]) -> bool:
    is_channelwise = source.layer.kind in (*NORMS, "prelu")
    return is_channelwise and (source.folded_into is not None or source.use.input in layer_outputs)


def _execution_orders(sources: Sequence[Source]) -> list[list[int]]:
    """The file's order, and the orders that take the longest or the shortest of parallel branches first."""
    ancestors = [source.ancestors for source in sources]
    orders = [list(range(len(sources)))]

    def by_length(branches: int, sign: int) -> list[int]:
        ends = nearest(branches, ancestors)
        return sorted(ends, key=lambda at: (sign * ancestors[at].bit_count(), -sign * at))

    for sign in (1, -1):
        order, done = [], 0
        stack = [(at, False) for at in by_length((1 << len(sources)) - 1, sign)]
        while stack:
            at, is_ready = stack.pop()
            if is_ready:
                order.append(at)
            elif not done >> at & 1:
                done |= 1 << at
                parents = by_length(ancestors[at], sign)
                stack += [(at, True), *((parent, False) for parent in parents)]
        if order not in orders:
            orders.append(order)
    return orders
