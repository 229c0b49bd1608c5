"""What speaks for and against each pairing, apart from order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import product

from converter.layers.layer import CONVS, NORMS
from converter.mapping.matching import vocabulary
from converter.mapping.matching.bits import mask_of
from converter.mapping.matching.destinations import Destination
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.sources import Source
from converter.mapping.matching.vocabulary import ATTENTION_ROLES, DIRECTION_ROLES

# Costs. Facts about the dataflow outweigh habits of naming.
_OTHER_SETTING = 16
_OTHER_KIND = 4
_INVENTED_BIAS = 2
_NUMBERED_SHORTCUT = 2
_SHARED_WORD = -1
_SAME_FORK = -3
_SAME_ROLE = -8

_TELLING_ROLES = {
    *ATTENTION_ROLES,
    *DIRECTION_ROLES,
    "attention output",
    "gate",
    "up",
    "shortcut",
    "encoder side",
    "decoder side",
}
_FAMILY = {"conv_transpose": "conv", **dict.fromkeys(NORMS, "norm")}
_DEEPEST_PREFIX = 3


class Evidence:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._costs: dict[tuple[int, int], int] = {}
        self.same_name = self._same_names()
        families = Counter(_family(destination) for destination in problem.destinations)
        self._is_numbered = [families[_family(destination)] > 1 for destination in problem.destinations]

    def cost(self, source: int, destination: int) -> int:
        if (source, destination) not in self._costs:
            self._costs[source, destination] = sum(cost for cost, _ in self._findings(source, destination))
        return self._costs[source, destination]

    def reasons(self, source: int, destination: int) -> list[str]:
        return [reason for cost, reason in self._findings(source, destination) if cost < 0]

    def _findings(self, source_index: int, index: int) -> Iterator[tuple[int, str]]:
        problem = self._problem
        source, destination = problem.sources[source_index], problem.destinations[index]
        for role in source.roles & destination.roles & _TELLING_ROLES:
            yield _SAME_ROLE, f"is the {role}"
        if "fork" in source.roles & destination.roles:
            yield _SAME_FORK, "shares its input"
        if "shortcut" in source.roles and self._is_numbered[index] and source.layer.kind in CONVS:
            yield _NUMBERED_SHORTCUT, ""
        if problem.option(source, destination).bias:
            yield _INVENTED_BIAS, ""
        hint = vocabulary.hinted_kind(destination.path)
        if hint and hint != _FAMILY.get(source.layer.kind, source.layer.kind):
            yield _OTHER_KIND, ""
        stated = destination.stated
        for name in ("strides", "dilations", "group", "groups"):
            if name in stated and stated[name] != source.layer.attributes.get(name, stated[name]):
                yield _OTHER_SETTING, ""
        if shared := source.name and vocabulary.words(source.name) & vocabulary.words(destination.path):
            yield _SHARED_WORD * len(shared), f"shares {'/'.join(sorted(shared))} with {source.name}"

    def allowed(self) -> list[int]:
        """`fits`, without the pairings that put a query in a key's place, or the like."""
        problem = self._problem
        allowed = list(problem.fits)
        for family in (ATTENTION_ROLES, DIRECTION_ROLES):
            claimed = {role: problem.with_role(role) for role in family}
            players = Counter(
                (fits, role) for source, fits in zip(problem.sources, problem.fits) for role in source.roles
            )
            for source, fits in zip(problem.sources, problem.fits):
                for role, mask in claimed.items():
                    # A `value` that outnumbers the model's values is some other layer.
                    taken = players[fits, role] >= (mask & fits).bit_count()
                    if role not in source.roles and (taken or source.roles & set(family)):
                        allowed[source.index] &= ~mask
        for source in problem.sources:
            if source.use in problem.fused_orders and not source.part:
                allowed[source.index] &= self._fused_alike(source)
        return allowed

    def _fused_alike(self, source: Source) -> int:
        """A fused layer moves whole only if its rows lie as the destination's name says, or as is usual."""
        order = self._problem.fused_orders[source.use]
        usual = tuple(role for role in ATTENTION_ROLES if role in source.roles)
        alike = (
            d.index for d in self._problem.destinations if (vocabulary.fused_roles(d.path) or usual) == order
        )
        namesake = self.same_name.get(source.index)
        return mask_of(alike) | (0 if namesake is None else 1 << namesake)

    def _same_names(self) -> dict[int, int]:
        """Sources and destinations of equal name. One side may wrap the other in a few more modules."""
        problem = self._problem
        left = {source.index: _source_path(source) for source in problem.sources if source.name is not None}
        right = {destination.index: destination.segments for destination in problem.destinations}
        best: dict[int, int] = {}
        for cut_left, cut_right in product(range(_DEEPEST_PREFIX), repeat=2):
            theirs = _by_name(right, cut_right)
            pairs = {at: theirs[name] for name, at in _by_name(left, cut_left).items() if name in theirs}
            pairs = {at: index for at, index in pairs.items() if problem.fits[at] >> index & 1}
            is_uncut = cut_left == cut_right == 0
            pairs_most = len(pairs) > max(len(left) // 2, 1)
            if len(pairs) > len(best) and (is_uncut or pairs_most):
                best = pairs
            if len(best) == len(left):
                break
        return best


def _source_path(source: Source) -> list[str]:
    path = vocabulary.segments(source.name or "")
    if "hidden_size" in source.layer.attributes:
        level = source.layer.attributes.get("stack_index", 0)
        return [*path, str(level), source.part or "forward"]
    return [*path, source.part] if source.part else path


def _by_name(paths: dict[int, list[str]], cut: int) -> dict[tuple[str, ...], int]:
    """The paths that are distinct without the most common choice of their first `cut` modules."""
    prefix = Counter(tuple(path[:cut]) for path in paths.values()).most_common(1)
    names = {
        at: vocabulary.tokens(".".join(path[cut:] if tuple(path[:cut]) == prefix[0][0] else path))
        for at, path in paths.items()
    }
    counts = Counter(names.values())
    return {name: at for at, name in names.items() if counts[name] == 1}


def _family(destination: Destination) -> object:
    *parents, leaf = destination.segments or [""]
    return (*parents, vocabulary.numbering(leaf)[0], max(len(shape) for _, shape in destination.forms[0]))
