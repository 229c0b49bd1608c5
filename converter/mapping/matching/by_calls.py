"""Matches a live model: its calls must follow the ONNX dataflow, whatever its names and their order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from converter.mapping.matching import vocabulary
from converter.mapping.matching.bits import lowest, mask_of, members
from converter.mapping.matching.evidence import Evidence
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.search import Pairing, Solution, cheapest
from converter.mapping.target import Call

# A cost, on the scale of those in evidence.py.
_NORM_OF_THE_LAST_LAYER = -1
# The sources placed, the folded norms that must yet be placed because they carry a bias, and the last source.
_State = tuple[int, int, int]


def call_order(problem: Problem, calls: Sequence[Call]) -> list[int]:
    """The destinations that ran, in order. It also marks those that shared their input."""
    first: dict[str, tuple[int, Call]] = {}
    for position, call in enumerate(calls):
        first.setdefault(call.path, (position, call))
    readers = Counter(call.input_id for _, call in first.values())
    placed = []
    for destination in problem.destinations:
        # A module may use its child's weights without calling it, as attention does its projections.
        path = destination.path
        if destination.slots.keys() == {"bias"} and path in first:
            # A module's own bias is for a layer inside it, and is added last.
            inside = (at for other, (at, _) in first.items() if f"{other}.".startswith(f"{path}."))
            placed.append((max(inside), destination.index))
            continue
        for owner in (path, path.rpartition(".")[0]):
            if owner in first and (owner == path or _uses_children(owner, problem)):
                placed.append((first[owner][0], destination.index))
                if owner == path and readers[first[owner][1].input_id] > 1:
                    destination.roles = destination.roles | {"fork"}
                break
    return [index for _, index in sorted(placed)]


def _uses_children(owner: str, problem: Problem) -> bool:
    module = problem.target.modules.get(owner)
    if module is None:
        return False
    if module.kind is not None:
        return True
    slots = (slot for slot in problem.target.slots if slot.name.startswith(owner))
    names = (slot.name.removeprefix(f"{owner}.") for slot in slots)
    return any("proj" in vocabulary.words(name) and "." not in name for name in names)


def solve(
    problem: Problem, evidence: Evidence, order: Sequence[int], allowed: Sequence[int]
) -> Solution | None:
    sources = problem.sources
    fillers = _fillers(allowed, len(problem.destinations))
    order = [index for index in order if fillers[index]]
    required = mask_of(source.index for source in sources if allowed[source.index] and not source.optional)

    def moves(step: int, state: _State) -> Iterator[tuple[int, _State, Pairing]]:
        done, owed, last = state
        index = order[step]
        choices = fillers[index] & ~done
        while choices:
            source = sources[lowest(choices)]
            bit = 1 << source.index
            choices &= ~(bit | (source.descendants if bit & required else 0))
            if source.ancestors & (required & ~done | owed) or source.descendants & done:
                continue
            cost, now_owed = evidence.cost(source.index, index), owed & ~bit
            if source.folded_into and source.folded_into.index == last:
                cost += _NORM_OF_THE_LAST_LAYER
            if problem.owes_norm(source, problem.destinations[index]):
                following = sources[source.index + 1 : source.index + 2]
                if not following or following[0].folded_into is not source:
                    continue
                now_owed |= bit << 1
            matters = bool(owed & bit) or not source.folded_into
            yield cost, (done | bit, now_owed, source.index), Pairing(source.index, index, matters)

    def is_complete(state: _State) -> bool:
        done, owed, _ = state
        return not required & ~done and not owed

    return cheapest(len(order), (0, 0, -1), moves, is_complete)


def _fillers(allowed: Sequence[int], count: int) -> list[int]:
    """For each destination, the sources allowed in it. Most sources share their mask with others."""
    by_mask: dict[int, int] = {}
    for at, mask in enumerate(allowed):
        by_mask[mask] = by_mask.get(mask, 0) | 1 << at
    fillers = [0] * count
    for mask, group in by_mask.items():
        for index in members(mask):
            fillers[index] |= group
    return fillers
