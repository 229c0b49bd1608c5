"""Says where the two models part: the layer, the ONNX node that it came closest to, and the likely cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from converter.graph.op_types import RECURRENT_OPS
from converter.layers import Layer, find_layers
from converter.layers.layer import RECURRENT
from converter.lockstep.choices import Choice
from converter.lockstep.constraints import Constraints
from converter.lockstep.replay import ReplayError
from converter.lockstep.sites import Family, Site
from converter.lockstep.tape import REARRANGING, Node, Role, Var, before, parameters_of, upstream
from converter.lockstep.turn import Stage, Turn, node_name
from converter.lockstep.wording import CHECK_CELL, contrast, shapes, step
from converter.proof.drift import differs
from converter.proof.live import LiveModel
from converter.proof.settings import differences
from converter.reader import Model
from converter.text import collapsed

_FARTHEST = 200
_FEWEST_RATIOS = 8


class Explainer:
    def __init__(
        self,
        stage: Stage,
        live: LiveModel,
        model: Model,
        pairing: Mapping[str, str],
        constraints: Constraints,
    ) -> None:
        self._stage, self._live, self._model, self._pairing, self._constraints = (
            stage,
            live,
            model,
            pairing,
            constraints,
        )

    def describe(self, failed: Turn | str, doubtful: Sequence[Choice]) -> list[str]:
        """`failed` is a site, or the place of an output. `doubtful` are the open choices before it."""
        if isinstance(failed, str):
            name = next(name for name, place in self._pairing.items() if place == failed)
            ours = self._stage.replay.tape.outputs[failed]
            theirs = self._stage.probe.tape.outputs.get(name) or next(
                iter(self._stage.probe.tape.outputs.values())
            )
            causes = [*self._earlier_settings(doubtful), *self._parting([ours], [theirs])]
            causes = causes or ["it has the right values in another order"]
            return [f"the output {name!r} differs. Likely cause: {causes[0]}", *self._gain(ours, theirs)]
        closest = self._closest(failed)
        near = f" It comes closest to the ONNX node {node_name(closest)}." if closest else ""
        cause = next(self._causes(failed, closest, doubtful))
        layer = self._path(failed.key)
        return [f"the layer {layer!r} has no counterpart in the ONNX model.{near} Likely cause: {cause}"]

    def _gain(self, ours: Var, theirs: Var) -> Iterator[str]:
        if ours.size != theirs.size or not (
            ours.is_float and theirs.is_float and ours.size >= _FEWEST_RATIOS
        ):
            return
        with suppress(ReplayError):
            ratios = self._stage.probe.array(theirs).ravel() / self._stage.replay.array(ours).ravel()
            gain = float(np.median(np.nan_to_num(ratios)))
            alike = int(np.isclose(ratios, gain, 1e-2, 0).sum())
            if gain and abs(gain - 1) > 1e-2 and alike > 0.9 * ours.size:
                yield f"the ONNX model's is {gain:.4g} times yours in {alike} of {ours.size} elements"

    def _path(self, key: str) -> str:
        name = self._stage.filling.slots[key].name
        modules = self._live.survey.modules
        paths = (name[:at] for at in range(len(name), 0, -1) if name[at : at + 1] == ".")
        return next(
            (path for path in paths if path in modules and modules[path].kind),
            name.rpartition(".")[0] or name,
        )

    def _closest(self, turn: Turn) -> Site | None:
        """Of its kind, and if possible of its size: the nearest, or else the first that is not taken."""
        stage, site = self._stage, turn.site
        every = [each for sites in stage.onnx.sites.values() for each in sites]
        nearby = stage.onnx.tables if site.family is Family.LOOKUP else turn.nearby
        pools: list[Iterable[Site]] = [nearby, every]
        if (module := self._live.survey.modules.get(self._path(turn.key))) and module.kind in RECURRENT:
            pools[:0] = ([s for s in pool if s.family is Family.RECURRENT] for pool in (nearby, every))
        for pool in pools:
            alike = [s for s in pool if s.node.is_layer == site.node.is_layer or s.node.name in RECURRENT_OPS]
            ranked = sorted(alike, key=lambda s: (self._is_taken(s), s.weight.size != site.weight.size))
            if ranked:
                return ranked[0]
        return None

    def _causes(self, turn: Turn, closest: Site | None, doubtful: Sequence[Choice]) -> Iterator[str]:
        site = turn.site
        if self._constraints.holds(turn.key):
            yield "the config pairs it with weights that do not give the ONNX model's values here"
        yield from turn.remarks
        for cause in self._settings(turn, closest) if closest else ():
            # With another width too, it is more likely another layer than a wrong setting.
            if closest and site.node.axes and closest.node.axes and closest.rows != site.rows:
                yield f"{cause}; {shapes(site, closest)}; check the number of blocks before it"
            yield cause
        if closest and closest.node.name in RECURRENT_OPS:
            if closest not in turn.nearby and turn.spot.is_exact and self._is_taken(closest):
                yield "your model has more recurrent layers than the ONNX model"
            # A cell that is spelled out begins with its first state, which the inputs do not reach.
            if closest not in turn.direct and any(var.role is Role.ACTIVATION for var in site.data):
                yield from self._parting(site.data, closest.data)
            yield f"the ONNX model applies {step(closest.node, self._stage.probe.tape)} here; {CHECK_CELL}"
        if len(turn.free) > 2 or (turn.free and all(var.role is not Role.ACTIVATION for var in site.data)):
            names = ", ".join(collapsed([var.key for var in turn.free]))
            yield f"the exporter kept only what is computed from {names}; export without constant folding"
        yield from self._narrower(doubtful)
        if closest and closest.weight.size != site.weight.size and closest in turn.direct:
            is_other_layer = site.node.is_layer and closest.node.is_layer and site.data[0].depth
            yield shapes(site, closest) + "; check its size, and the number of blocks before it" * bool(
                is_other_layer
            )
        yield from self._earlier_settings(doubtful)
        yield from self._misfed_cells(doubtful)
        if turn.spot.is_exact and site.data and not site.node.is_layer and closest not in turn.nearby:
            yield from self._contrast([site.node], _readers(turn.spot.values), site.data)
        yield from self._parting(site.data, closest.data if closest else [])
        if not closest or self._is_taken(closest):
            yield "your model has a layer more than the ONNX model here"
        elif closest.node.name.startswith("Conv"):
            yield "it gets the node's input, but gives another output; check its padding, stride and dilation"
        yield "it gets the node's input, perhaps in another order, but gives another output"

    def _narrower(self, doubtful: Sequence[Choice]) -> Iterator[str]:
        """A layer may pass as a part of a fused one, whose other rows then find no taker."""
        for choice in doubtful:
            ours = choice.turn.site
            for theirs, rows in choice.outcome.claims if ours.family is Family.PRODUCT else ():
                if rows and theirs.family is Family.PRODUCT:
                    taken = sum(len(claim.rows or ()) for claim, _ in self._stage.claims[theirs])
                    if taken == len(rows) < theirs.rows and not _has_siblings(ours):
                        yield f"{self._place(choice, theirs)}, {shapes(ours, theirs)}"

    def _misfed_cells(self, doubtful: Sequence[Choice]) -> Iterator[str]:
        """Nothing confirms a recurrent layer, so a mistake before it shows only later."""
        takers: dict[Site, list[Choice]] = {}
        for choice in doubtful:
            for claim in choice.outcome.claims:
                if claim.site.family is Family.RECURRENT and claim.site in choice.turn.direct:
                    takers.setdefault(claim.site, []).append(choice)
        for theirs, choices in takers.items():
            # A backward cell may be handed its input reversed.
            is_forward = theirs.node.origin.attributes.get("direction") != "reverse"
            if is_forward and not any(choice.turn.has_firm_input for choice in choices):
                where = self._place(choices[0], theirs)
                yield f"{where}, the input is in another order; check the flips, joins and reshapes before it"

    def _place(self, choice: Choice, theirs: Site) -> str:
        return f"in {self._path(choice.turn.key)!r} (ONNX node {node_name(theirs)})"

    @cached_property
    def _layers(self) -> dict[object, Layer]:
        return {op.node: use.layer for use in find_layers(self._model).uses for op in use.ops}

    def _settings(self, turn: Turn, theirs: Site) -> Iterator[str]:
        path = self._path(turn.key)
        module, layer = (
            self._live.survey.modules.get(path),
            theirs.node.origin and self._layers.get(theirs.node.origin.node),
        )
        if module and layer and turn.site.data and theirs.data:
            sized = layer.copy()
            sized.input_shape = theirs.data[0].shape
            seen = self._live.channels_first(path, turn.site.data[0].shape)
            if found := [str(each) for each in differences(sized, module, seen) if not each.fixable]:
                yield "; ".join(found)
            elif any(pads := layer.attributes.get("pads", ())) and self._is_padded(turn.site.data[0], theirs):
                yield f"the padding before it should be {list(pads)}, as all begins and then all ends"

    def _is_padded(self, var: Var, theirs: Site) -> bool:
        """Whether it is the node's input, made larger by one operation."""
        var = before(var, REARRANGING)
        if var.node is None or var.size <= theirs.data[0].size:
            return False
        return theirs.data[0] in self._twins(var.node.inputs[0])

    def _earlier_settings(self, doubtful: Sequence[Choice]) -> Iterator[str]:
        for choice in doubtful:
            for claim in choice.outcome.claims[:1]:
                if not choice.outcome.is_confirmed:
                    where = self._place(choice, claim.site)
                    yield from (f"{where}, {cause}" for cause in self._settings(choice.turn, claim.site))

    def _twins(self, var: Var) -> list[Var]:
        """A fingerprint hardly sees a shift by one pixel, so the sorted values must agree too."""
        stage = self._stage
        with suppress(ReplayError):
            if found := stage.locator.twins(var) if var.role is Role.ACTIVATION else []:
                ours, tolerance = np.sort(stage.replay.array(var), None), stage.locator.tolerance
                return [v for v in found if not differs(np.sort(stage.probe.array(v), None), ours, tolerance)]
        return []

    def _is_taken(self, site: Site) -> bool:
        """One site of a recurrent layer stands for all of them."""
        sites = self._stage.onnx.sites[site.node] if site.node.name in RECURRENT_OPS else [site]
        return any(map(self._stage.claims.get, sites))

    def _parting(self, ours: Sequence[Var], theirs: Sequence[Var]) -> Iterator[str]:
        """What each model does between the last value that both have, and these."""
        shared: dict[Var, list[Var]] = {}

        def is_ours_alone(var: Var) -> bool:
            shared[var] = self._twins(var) if len(shared) < _FARTHEST else [var]
            return var.role is Role.ACTIVATION and not shared[var]

        behind = upstream(ours, is_ours_alone)
        own = [var.node for var in behind if var.node and var.role is Role.ACTIVATION and not shared[var]]
        twins = {twin for var in behind for twin in shared.get(var) or self._twins(var)}
        depth = max((var.depth for var in twins), default=0)

        def is_theirs_alone(var: Var) -> bool:
            return var.role is Role.ACTIVATION and var not in twins and var.depth >= depth

        others = [var.node for var in upstream(theirs, is_theirs_alone) if var.node and is_theirs_alone(var)]
        yield from self._contrast(own, others, min(own, key=lambda node: node.index).inputs if own else ours)

    def _contrast(self, ours: Sequence[Node], theirs: Sequence[Node], start: Sequence[Var]) -> Iterator[str]:
        if applied := contrast(ours, self._stage.replay.tape, theirs, self._stage.probe.tape):
            last = next(self._layers_before(start), None)
            yield f"{f'after {last!r}' if last else 'before the first layer'}, {applied}"

    def _layers_before(self, values: Sequence[Var]) -> Iterator[str]:
        nodes = [var.node for var in upstream(values, lambda v: v.role is Role.ACTIVATION) if var.node]
        for earlier in sorted(nodes, key=lambda each: -each.index):
            keys = (
                var.key
                for weight in earlier.inputs
                if weight.role is Role.WEIGHT
                for var in parameters_of(weight)
            )
            yield from (self._path(key) for key in keys if key)


def _readers(values: Iterable[Var]) -> list[Node]:
    """The operations that take one of the values, rearranged at most."""
    waiting, found = list(values), []
    while waiting:
        for node in waiting.pop().readers:
            if node.kind in REARRANGING:
                waiting += node.outputs
            else:
                found.append(node)
    return found


def _has_siblings(site: Site) -> bool:
    """Whether other layers read its input, and so may take the other rows of a fused one."""
    return sum(node.is_layer for node in _readers([before(site.data[0], REARRANGING)])) > 1
