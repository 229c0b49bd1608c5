"""Where a value of the user's model stands in the ONNX model, and which of its sites lie just ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from converter.lockstep.fingerprints import Index
from converter.lockstep.probe import Probe
from converter.lockstep.replay import Replay
from converter.lockstep.sites import FAMILIES, Family, Site, sites_of, table_of
from converter.lockstep.tape import MOVING, REARRANGING, Kind, Node, Role, Var
from converter.tensor import Array, Entry

_MOST_VALUES = 16
_FARTHEST = 400


class Part(NamedTuple):
    """The features of one ONNX layer: where they stand, how many, and by what ours are scaled."""

    tip: Var
    width: int
    factor: float = 1.0


class Arrangement(NamedTuple):
    """The user's features are the `picks` among those of the `parts`, joined."""

    parts: tuple[Part, ...]
    picks: Array


class Spot(NamedTuple):
    """An exact spot holds the same numbers as its `values`. Any other lies somewhere after them.

    `owed` is a bias that must be added before it does.
    """

    values: tuple[Var, ...] = ()
    is_exact: bool = False
    arrangement: Arrangement | None = None
    owed: Entry | None = None

    @property
    def depth(self) -> int:
        return max((var.depth for var in self.values), default=-1)


def merged(spots: Sequence[Spot]) -> Spot:
    """The branch that has come furthest tells where a join is."""
    if len(spots) == 1:
        return spots[0]
    depth = max((spot.depth for spot in spots), default=-1)
    furthest = [spot for spot in spots if spot.depth == depth]
    values = dict.fromkeys(var for spot in furthest for var in spot.values)
    arranged = (spot.arrangement for spot in furthest if spot.arrangement)
    return Spot(tuple(values)[:_MOST_VALUES], False, next(arranged, None))


class SiteMap:
    """The ONNX model's sites, and the way from a value to them."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.sites = {node: found for node in probe.tape.nodes if (found := list(_offered(node)))}
        every = [site for sites in self.sites.values() for site in sites]
        self.tables = [
            Site(n, 0, Family.LOOKUP)
            for n in probe.tape.nodes
            if n.kind is Kind.LOOKUP and table_of(n.output)
        ]
        # No value of the model's inputs leads to these.
        self.rootless = [site for site in every if all(var.role is not Role.ACTIVATION for var in site.data)]
        made = (var for node in probe.tape.nodes for var in node.outputs if var.role is Role.ACTIVATION)
        values = dict.fromkeys([*probe.inputs, *made, *(var for site in self.rootless for var in site.data)])
        self.index = Index((var for var in values if probe.has_array(var)), probe.array)

    def direct(self, values: Iterable[Var]) -> list[Site]:
        """The sites that read one of the values, rearranged at most."""
        return list(self._ahead(values, only_rearranged=True))

    def nearby(self, values: Iterable[Var]) -> list[Site]:
        """The sites up to the next layers, the nearest first."""
        return list(self._ahead(values, only_rearranged=False))

    def _ahead(self, values: Iterable[Var], only_rearranged: bool) -> Iterator[Site]:
        waiting = deque(values)
        depth, seen = max((var.depth for var in waiting), default=0), set[Node]()
        while waiting and len(seen) < _FARTHEST:
            for node in waiting.popleft().readers:
                if node in seen:
                    continue
                seen.add(node)
                yield from self.sites.get(node, ())
                if node.kind in REARRANGING or not only_rearranged:
                    waiting += (var for var in node.outputs if var.depth <= depth)


def _offered(node: Node) -> Iterator[Site]:
    yield from sites_of(node)
    if node.kind in (Kind.ADD, Kind.MULTIPLY):
        rows = (at for at, var in enumerate(node.inputs) if var.role is Role.ACTIVATION and table_of(var))
        yield from (Site(node, at, FAMILIES[node.kind]) for at in rows)


class Locator:
    """Finds spots when they are asked for. The search states those that its choices imply."""

    def __init__(self, onnx: SiteMap, replay: Replay, tolerance: float) -> None:
        self.tolerance = tolerance
        self._onnx = onnx
        self._replay = replay
        self._spots: dict[Var, Spot] = {}
        self._stated: dict[Var, Spot] = {}

    def state(self, var: Var, spot: Spot) -> None:
        (self._spots if spot.is_exact else self._stated)[var] = spot

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for var in node.outputs:
                self._spots.pop(var, None)
                self._stated.pop(var, None)

    def twins(self, var: Var) -> list[Var]:
        """The ONNX model's values that hold the same numbers."""
        if not self._onnx.index.holds_size(var.size):
            return []
        array = self._replay.array(var)
        return [] if array.dtype.kind == "c" else self._onnx.index.find(array, self.tolerance)

    def spot(self, var: Var) -> Spot:
        if var.role is not Role.ACTIVATION:
            return Spot(tuple(self.twins(var)), True)
        waiting, found = [var], dict[Var, list[Var]]()
        while waiting:
            value = waiting[-1]
            if value in self._spots:
                waiting.pop()
                continue
            node = value.node
            sources = [source for source in node.inputs if source.role is Role.ACTIVATION] if node else []
            if value not in found:
                # Twins make the way here needless, unless features may have been arranged on it.
                found[value] = [] if node and node.kind in REARRANGING else self.twins(value)
                if len(sources) == 1 or not found[value]:
                    waiting += sources
            else:
                known = [self._spots[source] for source in sources if source in self._spots]
                self._spots[value] = self._derived(value, found[value], merged(known))
        return self._spots[var]

    def _derived(self, var: Var, twins: Sequence[Var], before: Spot) -> Spot:
        node = var.node
        if node and node.kind in REARRANGING:
            return before
        before = self._stated.get(var, before)
        arrangement = (
            None if node is None or (node.is_layer and var not in self._stated) else before.arrangement
        )
        if arrangement and node and node.kind not in MOVING and var not in self._stated:
            parts = tuple(part._replace(factor=1.0) for part in arrangement.parts)
            arrangement = arrangement._replace(parts=parts) if len(parts) == 1 else None
        if twins:
            return Spot(tuple(twins[: _MOST_VALUES * 4]), True, arrangement)
        if node and node.is_layer and var not in self._stated:
            layers = (site.node.output for site in self._onnx.nearby(before.values) if site.node.is_layer)
            return Spot(tuple(layers)[:_MOST_VALUES] or before.values)
        return Spot(before.values, False, arrangement)
