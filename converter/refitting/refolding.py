"""Finds parameters that compute what the tuned ones do, and that the port could have given.

The port gave a fixed value to each parameter that the exporter had folded away. These go back to those
values, and their neighbours make up for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from converter.lockstep.elementwise import is_close
from converter.lockstep.filling import Filling, Piece, values_of
from converter.lockstep.fingerprints import fingerprint
from converter.lockstep.inversion import Needed, Solver
from converter.lockstep.replay import Replay, ReplayError
from converter.lockstep.sites import Family, Site, core, sites_of
from converter.lockstep.tape import MOVING, Node, Role, Tape, Var, parameters_of, upstream
from converter.mapping.target import Slot
from converter.refitting.chains import Chain, Link, thin
from converter.refitting.goals import Unfit
from converter.tensor import Array, Entry, steps
from converter.text import listed

_SOLVED = 1e-4


class Refolding:
    """`values` has the parameters that take other values than the tuned ones.

    `derived` ones follow from others in the file, as a weight norm's gain does. `seen` are those that fed an
    output, and `folded` the changed ones among them that are `fixed`: the file has no tensor for them.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        slots: Mapping[str, Slot],
        ported: Callable[[str], Array],
        tuned: Callable[[str], Array],
        changed: Collection[str],
        fixed: Collection[str],
    ) -> None:
        self._entries, self._ported, self._tuned, self._changed = entries, ported, tuned, changed
        self._fixed = fixed
        self._slots = {key: slot._replace(optional=False) for key, slot in slots.items()}
        self.values: dict[str, Array] = {}
        self.derived: set[str] = set()
        self.seen: set[str] = set()
        self.folded: set[str] = set()

    def current(self, key: str) -> Array:
        if key in self.values:
            return self.values[key]
        return self._ported(key) if key in self._fixed else self._tuned(key)

    def refold(self, tape: Tape, places: Iterable[str]) -> None:
        """For the outputs in these places. Raises Unfit."""
        feeding = upstream(tape.outputs[place] for place in places)
        self._tape, self._live = tape, {var.node for var in feeding if var.node}
        self._wanted: dict[Var, Array] = {}
        self._owed: dict[Var, tuple[Array, list[str]]] = {}
        nodes = [node for node in tape.nodes if node in self._live]
        sites = [site for node in nodes for site in sites_of(node)]
        done: set[Node] = set()
        problems: list[str] = []
        for site in sites:
            is_link = site.family in (Family.SCALE, Family.SHIFT) and self._moved(site.weight)
            if site.node not in done and (is_link or site.node.output in self._owed):
                chain = Chain(site.node.output, self._live, Replay(tape, self._tuned))
                if site.node in chain.nodes or not is_link:
                    done.update(chain.nodes)
                    problems += self._fold(chain)
        if problems:
            raise Unfit(*problems)
        weights = list(dict.fromkeys(map(_weight, sites)))
        uses = Counter(key for var in weights for key in _keys(var))
        for var in weights:
            self._settle(var, uses)
        self._check(weights)
        self.seen.update(var.key for var in feeding if var.key)

    def _value(self, var: Var, parameter: Callable[[str], Array]) -> Array:
        return Replay(self._tape, parameter).evaluate(var, {})

    def _goal(self, var: Var) -> Array:
        return self._wanted[var] if var in self._wanted else self._value(var, self._tuned)

    def _moved(self, var: Var) -> list[str]:
        return [key for key in _keys(var) if key in self._changed and key in self._fixed]

    def _is_free(self, var: Var | None) -> bool:
        return var is not None and any(key not in self._fixed for key in _keys(var))

    def _fold(self, chain: Chain) -> list[str]:
        """Gives the problem, if there is one."""
        links = list(chain.links())
        owed, blamed = self._owed.pop(chain.start, (np.zeros(()), []))
        owed = chain.at_end(owed) if blamed else owed
        blamed = [*blamed, *(key for link in links if link.weight for key in self._moved(link.weight))]
        self.folded.update(blamed)
        tuned = [link.effect(self._goal(link.weight) if link.weight else link.fixed) for link in links]  # type: ignore[arg-type]
        now, ratio = list(tuned), np.ones(())
        for at, link in enumerate(links):
            if link.weight and not self._is_free(link.weight):
                self._wanted[link.weight] = self._value(link.weight, self._ported)
                now[at] = link.effect(self._wanted[link.weight])
                if link.is_scale and self._moved(link.weight):
                    ratio = ratio * tuned[at] / now[at]
        if (ratio != 1).any() and self._take_scale(chain, links, now, ratio):
            ratio = np.ones(())
        shift = _total(links, tuned, owed) - ratio * _total(links, now, np.zeros(()))
        if np.any(shift) and self._take_shift(links, now, shift / ratio):
            shift = np.zeros(())
        if ((ratio != 1).any() or np.any(shift)) and not self._pass_on(chain, ratio, shift, blamed):
            lack = (
                "nothing beside it that could take its scale" if (ratio != 1).any() else "no bias beside it"
            )
            return [f"{listed(list(dict.fromkeys(blamed)))}: the graph has no place for this, and {lack}"]
        return []

    def _take_scale(self, chain: Chain, links: Sequence[Link], now: list[Array], ratio: Array) -> bool:
        for at, link in reversed(list(enumerate(links))):
            if not (link.is_scale and link.weight and self._is_free(link.weight)):
                continue
            if (factors := link.gathered(ratio, link.weight.size)) is not None:
                factors = (1 / factors if link.is_inverse else factors).reshape(link.weight.shape)
                self._wanted[link.weight] = self._goal(link.weight) * factors
                now[at] = link.effect(self._wanted[link.weight])
                return True
        if chain.head and self._is_free(kernel := chain.head.weight):
            for link, labels in chain.rows():
                if (factors := link.gathered(ratio, int(max(labels.max(), link.labels.max())))) is not None:
                    scaled = self._goal(kernel) * factors[thin(labels).astype(np.int64) - 1]
                    self._wanted[kernel] = scaled.astype(np.float32)
                    return True
        return False

    def _take_shift(self, links: Sequence[Link], now: Sequence[Array], shift: Array) -> bool:
        for link, effect in reversed(list(zip(links, now))):
            if link.is_scale:
                shift = np.where(shift == 0, 0, shift / effect)
            if link.is_scale or not (link.weight and self._is_free(link.weight)):
                continue
            if (terms := link.gathered(shift, link.weight.size)) is not None:
                terms = (-terms if link.is_inverse else terms).reshape(link.weight.shape)
                self._wanted[link.weight] = self._goal(link.weight) + terms
                return True
        return False

    def _pass_on(self, chain: Chain, ratio: Array, shift: Array, blamed: list[str]) -> bool:
        """The products that follow take the scale into their columns, and owe their biases the shift."""
        followers = chain.followers()
        for site, way in followers:
            (data,), factors, terms = site.data, ratio, shift
            for node in way:
                factors, terms = (chain.run(node, node.inputs[0], each) for each in (factors, terms))
            kernel = self._goal(site.weight)
            if np.any(terms):
                self._owed[site.node.output] = (
                    thin(chain.run(site.node, data, terms, {site.weight: kernel})),
                    blamed,
                )
            if (factors != 1).any():
                if (
                    not self._is_free(site.weight)
                    or (scaled := _columns_scaled(site, kernel, factors)) is None
                ):
                    return False
                sample = np.random.default_rng(0).standard_normal(data.shape)
                expected = chain.run(site.node, data, sample * factors, {site.weight: kernel})
                if not is_close(chain.run(site.node, data, sample, {site.weight: scaled}), expected, _SOLVED):
                    return False
                self._wanted[site.weight] = scaled
        return bool(followers)

    def _settle(self, var: Var, uses: Mapping[str, int]) -> None:
        """Gives the parameters of a weight the values that it needs."""
        keys = _keys(var)
        if var not in self._wanted and not any(key in self._changed for key in keys):
            return
        self.folded.update(self._moved(var))
        derived = {key for key in keys if self._is_derived(key, keys)}
        self.derived |= derived
        free = sorted(
            (key for key in keys if key not in self._fixed),
            key=lambda key: (-self._tape.parameters[key].size, uses[key]),
        )
        if not derived and not self._was_held_whole(var, free):
            is_touched = var in self._wanted or self._moved(var) or not self.values.keys().isdisjoint(keys)
            if not is_touched or np.array_equal(
                self._value(var, self.current), self._goal(var).astype(np.float32)
            ):
                return
        for unknown in [*([key] for key in free if key not in derived), *([free] if free[1:] else [])]:
            if self._solve(var, unknown):
                return

    def _is_derived(self, key: str, keys: Sequence[str]) -> bool:
        entry = self._entries[key]
        others = (name for other in keys if other != key for name in self._entries[other].sources)
        return any(step.op in steps.REDUCTIONS for step in entry.history) and not {*entry.sources}.isdisjoint(
            others
        )

    def _was_held_whole(self, var: Var, free: Sequence[str]) -> bool:
        """Whether a parameter was given the result of its own arithmetic, as a normalised one can be."""
        parts = upstream([var], lambda each: each.role is Role.WEIGHT)
        if not free or all(
            each.node.kind in MOVING for each in parts if each.node and each.role is Role.WEIGHT
        ):
            return False
        if self._tape.parameters[free[0]].size != var.size:
            return False
        return (
            fingerprint(self._ported(free[0])).distance(fingerprint(self._value(var, self._ported))) < _SOLVED
        )

    def _solve(self, var: Var, unknown: Sequence[str]) -> bool:
        filling = Filling(self._slots, self.current)
        filling.add(
            {key: Piece(steps.from_array(self.current(key))) for key in _keys(var) if key not in unknown}
        )
        needed = Needed(steps.from_array(np.asarray(self._goal(var), np.float32, order="C")))
        with suppress(ReplayError):
            if pieces := Solver(Replay(self._tape, filling.array), filling).solve(var, needed):
                for key, piece in pieces.items():
                    told = True if piece.places is None else piece.places >= 0
                    self.values[key] = np.where(told, values_of(piece), self.current(key))
                return True
        return False

    def _check(self, weights: Sequence[Var]) -> None:
        problems = []
        for var in weights:
            keys = _keys(var)
            is_touched = any(key in self.values or key in self.derived for key in keys)
            if not (is_touched or var in self._wanted or self._moved(var)):
                continue
            if not is_close(self._value(var, self.current), self._goal(var), _SOLVED):
                names = listed(self._moved(var) or keys)
                problems.append(f"{names}: the graph has no place for the tuned values")
        if problems:
            raise Unfit(*dict.fromkeys(problems))


def _weight(site: Site) -> Var:
    return site.weight if site.family is Family.PRODUCT else core(site.weight)


def _keys(var: Var) -> list[str]:
    return [each.key for each in parameters_of(var)]


def _total(links: Sequence[Link], effects: Sequence[Array], start: Array) -> Array:
    """What the chain makes of `start`."""
    for link, effect in zip(links, effects):
        start = start * effect if link.is_scale else start + effect
    return start


def _columns_scaled(site: Site, kernel: Array, factors: Array) -> Array | None:
    """`factors` stand beside the product's data, and may vary only along its summed axes."""
    (data,), summed = site.data, site.node.axes[1 - site.position].summed
    full = np.moveaxis(np.broadcast_to(factors, data.shape), summed, range(len(summed)))
    vector = full.reshape(*full.shape[: len(summed)], -1)[..., 0].ravel()
    own = site.node.axes[site.position].summed
    width = int(np.prod([site.weight.shape[axis] for axis in own[: len(summed)]]))
    if len(vector) % width or site.rows % (groups := len(vector) // width):
        return None
    ordered = kernel.transpose(site.kernel_order).reshape(groups, site.rows // groups, width, -1)
    scaled: Array = (ordered * vector.reshape(groups, 1, width, 1)).reshape(site.kernel_shape)
    return scaled.transpose(np.argsort(site.kernel_order))
