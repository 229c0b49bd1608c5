"""Says where the two models part: the layer, the ONNX node that it came closest to, and the likely cause."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from converter.graph import Op
from converter.graph.op_types import RECURRENT_OPS
from converter.layers import Layer, find_layers
from converter.lockstep.choices import Choice
from converter.lockstep.constraints import Constraints
from converter.lockstep.replay import ReplayError
from converter.lockstep.sites import Family, Site, sites_of
from converter.lockstep.tape import REARRANGING, Kind, Node, Role, Tape, Var, before, parameters_of, upstream
from converter.lockstep.turn import Stage, Turn, node_name
from converter.proof.live import LiveModel
from converter.proof.settings import differences
from converter.reader import Model
from converter.text import collapsed

_FARTHEST = 200
_MOST_STEPS_SHOWN = 8
_FEWEST_RATIOS = 8
_SETTINGS = (
    *("kernel_shape", "strides", "pads", "auto_pad", "ceil_mode", "count_include_pad"),
    *("hidden_size", "direction"),
)
_CHECK_RECURRENT = (
    "check the kind of cell, its size and direction, the number of layers, and which axis is the batch"
)
_CHECK = "check the sizes, bias, activation, padding, pooling, scaling and epsilon there"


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
        every = (each for sites in stage.onnx.sites.values() for each in sites)
        nearby = stage.onnx.tables if site.family is Family.LOOKUP else turn.nearby
        for pool in (nearby, every):
            alike = [s for s in pool if s.node.is_layer == site.node.is_layer or s.node.name in RECURRENT_OPS]
            ranked = sorted(
                alike, key=lambda s: (bool(stage.claims.get(s)), s.weight.size != site.weight.size)
            )
            if ranked:
                return ranked[0]
        return None

    def _causes(self, turn: Turn, closest: Site | None, doubtful: Sequence[Choice]) -> Iterator[str]:
        site = turn.site
        if self._constraints.holds(turn.key):
            yield "the config pairs it with weights that do not give the ONNX model's values here"
        yield from turn.remarks
        if closest:
            yield from self._settings(turn, closest)
        if closest and closest.node.name in RECURRENT_OPS:
            # A cell that is spelled out begins with its first state, which the inputs do not reach.
            if closest not in turn.direct and any(var.role is Role.ACTIVATION for var in site.data):
                yield from self._parting(site.data, closest.data)
            yield f"the ONNX model applies {_step(closest.node)} here; {_CHECK_RECURRENT}"
        if len(turn.free) > 2 or (turn.free and all(var.role is not Role.ACTIVATION for var in site.data)):
            names = ", ".join(collapsed([var.key for var in turn.free]))
            yield f"the exporter kept only what is computed from {names}; export without constant folding"
        if closest and closest.weight.size != site.weight.size and closest in turn.direct:
            ours, theirs = (
                list(each.kernel_shape if each.node.axes else each.weight.shape) for each in (site, closest)
            )
            yield f"its weight has the shape {ours}, and the node's has {theirs}"
        yield from self._earlier_settings(doubtful)
        yield from self._parting(site.data, closest.data if closest else [])
        if closest and self._stage.claims.get(closest):
            yield "your model has a layer more than the ONNX model here"
        yield "it gets the node's input, but gives another output; check its padding, stride and dilation"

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
                    where = f"in {self._path(choice.turn.key)!r} (ONNX node {node_name(claim.site)})"
                    yield from (f"{where}, {cause}" for cause in self._settings(choice.turn, claim.site))

    def _twins(self, var: Var) -> list[Var]:
        with suppress(ReplayError):
            return self._stage.locator.twins(var) if var.role is Role.ACTIVATION else []
        return []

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
        ours_does, theirs_does = _steps(own, self._stage.replay.tape), _steps(others, self._stage.probe.tape)
        if not ours_does and not theirs_does:
            return
        first = min(own, key=lambda node: node.index).inputs if own else ours
        last = next(self._layers_before(first), None)
        place = f"after {last!r}" if last else "before the first layer"
        applied = f"the ONNX model applies {_listed(theirs_does)}, and yours applies {_listed(ours_does)}"
        check = _CHECK_RECURRENT if any(node.name in RECURRENT_OPS for node in others) else _CHECK
        yield f"{place}, {applied}; {check}"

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


def _step(node: Node) -> str:
    """With what tells it from another operation of its name, where that is a usual mistake."""
    site = next(sites_of(node), None)
    if site and site.family is Family.PRODUCT and node.axes:
        return f"{node.name} (weight {list(site.kernel_shape)})"
    if site and site.family is Family.SHIFT:
        return f"{node.name} (a bias)"
    has_settings = node.name.endswith("Pool") or node.name in RECURRENT_OPS
    stated = node.origin.attributes if has_settings and isinstance(node.origin, Op) else {}
    shown = [
        f"{name}={list(value) if isinstance(value, tuple) else value}"
        for name in _SETTINGS
        if (value := stated.get(name)) and value != "NOTSET"
    ]
    return f"{node.name} ({', '.join(shown)})" if shown else node.name


def _steps(nodes: Sequence[Node], tape: Tape) -> list[str]:
    """Those that do more than move a value, or return it."""
    ordered = sorted(set(nodes) - {var.node for var in tape.outputs.values()}, key=lambda node: node.index)
    return list(
        dict.fromkeys(_step(node) for node in ordered if node.kind not in (*REARRANGING, Kind.BROADCAST))
    )


def _listed(names: Sequence[str]) -> str:
    more = " and more" if names[_MOST_STEPS_SHOWN:] else ""
    return ", ".join(names[:_MOST_STEPS_SHOWN]) + more or "nothing"
