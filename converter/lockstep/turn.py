"""The search's visit to one site of the user's model, and what the ways of filling it have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from enum import Flag, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from converter.lockstep.filling import Filling, Pieces
from converter.lockstep.inversion import Needed, Solver
from converter.lockstep.replay import Replay, ReplayError
from converter.lockstep.sites import Family, Site
from converter.lockstep.spots import Locator, SiteMap, Spot, merged
from converter.lockstep.tape import Var
from converter.proof.drift import samples_agree
from converter.tensor import Array, Entry


class Freedom(Flag):
    """What is tried only once the plain ways have failed."""

    NONE = 0
    KERNELS = auto()  # Another order of a product's features, or another scale.
    VECTORS = auto()  # Other weights and other orders at the remaining sites, and unconfirmed products.
    ALL = KERNELS | VECTORS


class Claim(NamedTuple):
    """An ONNX site that is spoken for: all of it, or some of its rows."""

    site: Site
    rows: frozenset[int] | None = None

    def overlaps(self, other: Claim) -> bool:
        return self.rows is None or other.rows is None or not self.rows.isdisjoint(other.rows)


class Outcome(NamedTuple):
    """`results` are the node's outputs, if they were computed. A confirmed outcome gave the ONNX node's.

    It `is_firm` if it gave them element by element, which a fingerprint can seem to do by chance.
    """

    pieces: Pieces
    evidence: str
    claims: tuple[Claim, ...] = ()
    spot: Spot | None = None
    results: list[Any] | None = None
    is_confirmed: bool = False
    is_blind: bool = False
    rotation: Hashable = None
    is_far_fetched: bool = False
    is_firm: bool = False


class Option(NamedTuple):
    """`key` means the same way of filling at every site of a repeated block."""

    key: Hashable
    attempt: Callable[[], Outcome | None]

    def marked(self, **changes: Any) -> Option:
        return Option(self.key, lambda: (outcome := self.attempt()) and outcome._replace(**changes))


class Stage:
    """The two runs, and the state of the search over them."""

    def __init__(self, onnx: SiteMap, replay: Replay, filling: Filling, tolerance: float) -> None:
        self.onnx = onnx
        self.probe = onnx.probe
        self.replay = replay
        self.filling = filling
        self.solver = Solver(replay, filling)
        self.locator = Locator(onnx, replay, tolerance)
        self.claims: dict[Site, list[tuple[Claim, Turn]]] = {}


class Turn:
    """`rivals` are the claims among which it chooses. `blockers` are earlier turns that took one away."""

    def __init__(self, stage: Stage, site: Site, number: int, freedom: Freedom) -> None:
        self.stage = stage
        self.site = site
        self.number = number
        self.freedom = freedom
        self.free = stage.filling.free(site.weight)
        self.key = max(self.free, key=lambda var: var.size).key if self.free else ""
        self.rivals: set[Claim] = set()
        self.blockers: set[Turn] = set()
        self.follows_a_guess = self.may_rescale = False
        self.outcome: Outcome | None = None
        self.remarks: list[str] = []

    @cached_property
    def spot(self) -> Spot:
        return merged([self.stage.locator.spot(var) for var in self.site.data])

    @cached_property
    def direct(self) -> list[Site]:
        return self.stage.onnx.direct(self.spot.values) if self.spot.is_exact else []

    @cached_property
    def nearby(self) -> list[Site]:
        """With the direct ones first. The ONNX model may hold as a constant what this one computes."""
        onnx = self.stage.onnx
        return list(dict.fromkeys([*self.direct, *(onnx.nearby(self.spot.values) or onnx.rootless)]))

    @cached_property
    def has_firm_input(self) -> bool:
        """Whether it gets the very input of an ONNX layer. A vector may yet belong before that value."""
        data = self.site.data
        if len(data) != 1 or self.site.family in (Family.SHIFT, Family.SCALE):
            return False
        with suppress(ReplayError):
            ours, probe = _features_last(self.site, self.stage.replay.array(data[0])), self.stage.probe
            layers = (s for s in self.direct if s.node.is_layer and s.data and probe.has_array(s.data[0]))
            for theirs in (_features_last(site, probe.array(site.data[0])) for site in layers):
                # The batch of a recurrent layer may come first or second.
                views = [ours] if self.site.node.axes or ours.ndim != 3 else [ours, ours.swapaxes(0, 1)]
                if ours.shape[-1:] == theirs.shape[-1:] and samples_agree(
                    theirs, views, self.stage.locator.tolerance
                ):
                    return True
        return False

    def is_available(self, claim: Claim) -> bool:
        takers = {turn for other, turn in self.stage.claims.get(claim.site, ()) if claim.overlaps(other)}
        self.blockers |= takers
        return not takers

    def by_name(self, sites: Iterable[Site]) -> list[Site]:
        """Names decide nothing, but where they were kept, they save backtracking."""
        listed = list(sites)
        if len(listed) < 2:
            return listed
        module = _dotted(self.key.rpartition(".")[0] or self.key)

        def is_unlike(site: Site) -> bool:
            names = [site.node.origin.name] if site.node.origin else []
            names += (name for entry in self.stage.probe.stored(site.weight) for name in entry.sources)
            return not any(module in _dotted(name) for name in names)

        return sorted(listed, key=is_unlike)

    def solved(self, weight: Var, entry: Entry, sources: Iterable[Var]) -> Pieces | None:
        """`sources` are the ONNX model's weights that the entry is made from."""
        probe, sources = self.stage.probe, list(sources)
        factors = probe.factors.get(sources[0], ()) if sources else ()
        stored = [] if weight.key else [stored for var in sources for stored in probe.stored(var)]
        return self.stage.solver.solve(weight, Needed(entry, stored, factors))


def _features_last(site: Site, data: Array) -> Array:
    summed = site.node.axes[1 - site.position].summed if site.node.axes else ()
    return np.moveaxis(data, summed, range(-len(summed), 0))


def node_name(site: Site) -> str:
    return repr(site.node.origin.name) if site.node.origin else "an output"


def _dotted(name: str) -> str:
    return f".{re.sub(r'[./_]+', '.', name)}."
