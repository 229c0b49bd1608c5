"""A match as a config: `layers` name the layers, and `rules` bridge what is left to the target's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.errors import MatchError
from converter.frameworks.pytorch.layout import BATCH_COUNTER
from converter.layers.kinds import Found
from converter.layers.layer import RECURRENT
from converter.mapping.matching.fusion import output_axis
from converter.mapping.matching.problem import Problem
from converter.mapping.patterns import literal_pattern
from converter.mapping.target import Slot
from converter.tensor import DType, Shape

if TYPE_CHECKING:
    from converter.mapping.matching.solver import Pair


class LoosePair(NamedTuple):
    name: str
    slot: Slot
    axis_order: list[int] | None
    evidence: str


class _Wire(NamedTuple):
    """Where a parameter goes. In a fused layer, `rows` of it go to place number `place` of the slot."""

    key: str
    slot: Slot
    shape: Shape
    dtype: DType
    rows: range | None = None
    place: int = 0


class ConfigWriter:
    """`layers` and `rules` are config data. `evidence` has a line for each entry of `layers`."""

    def __init__(self, problem: Problem, dtype: DType | None, overrides: bool) -> None:
        """`dtype` becomes the config's. If it `overrides`, the slots' own float types do not count."""
        self._problem = problem
        self._overrides = overrides
        self._dtype = dtype
        self._wires: list[_Wire] = []
        self.layers: dict[str, dict[str, Any]] = {}
        self.evidence: dict[str, str] = {}
        self.rules: list[dict[str, Any]] = []

    def add_layers(self, pairs: Sequence[Pair]) -> None:
        by_use: dict[Found, list[Pair]] = {}
        for pair in pairs:
            by_use.setdefault(pair.source.use, []).append(pair)
        for found in by_use.values():
            own = [pair for pair in found if not pair.source.folded_into]
            setting = self.layers[own[0].source.selector] = self._setting(own)
            for pair in found:
                if pair.source.folded_into:
                    setting["batchnorm"] = pair.destination.path
                    had_bias = "bias" in pair.source.use.layer.tensors
                    bias_changes = setting.get("bias") is not None
                    setting["bias"] = had_bias != bias_changes
                stated = pair.destination.stated
                if pair.source.layer.kind == "batch_norm" and "epsilon" in stated:
                    setting["batchnorm_epsilon"] = stated["epsilon"]
                self._wire(pair, setting)
            notes = (f"{'batch norm: ' if pair.source.folded_into else ''}{pair.evidence}" for pair in found)
            self.evidence[own[0].source.selector] = ". ".join(dict.fromkeys(notes))

    def add_loose(self, pairs: Sequence[LoosePair]) -> None:
        for name, slot, axis_order, evidence in pairs:
            tensor = self._problem.network.loose[name].tensor
            self.layers[name], self.evidence[name] = {"name": slot.key}, evidence
            steps = self._steps(_Wire(slot.key, slot, () if axis_order else tensor.shape, tensor.dtype))
            if axis_order:
                steps.insert(0, {"transpose": axis_order})
            if steps:
                self.rules.append({"from": literal_pattern(slot.key), "ops": steps})

    def leave_out(self, selector: str, why: str) -> None:
        self.layers[selector], self.evidence[selector] = {"drop": True}, why

    def add_rules(self) -> None:
        """Parameters and slots that share rows form one rule."""
        rule_of: dict[object, list[_Wire]] = {}
        for wire in self._wires:
            parts = {id(found): found for end in (wire.key, wire.slot) if (found := rule_of.get(end))}
            joined = [*(earlier for part in parts.values() for earlier in part), wire]
            rule_of |= {end: joined for member in joined for end in (member.key, member.slot)}
        for wires in {id(wires): wires for wires in rule_of.values()}.values():
            rule = self._rule(wires)
            if rule["from"] != rule["to"] or len(rule) > 2:
                self.rules.append(rule)

    def _setting(self, own: Sequence[Pair]) -> dict[str, Any]:
        source, destination, _ = own[0]
        option = self._problem.option(source, destination)
        if len({self._problem.option(pair.source, pair.destination)[1:] for pair in own}) > 1:
            parts = " and ".join(repr(pair.destination.label) for pair in own)
            raise MatchError(
                f"{parts} share {source.selector}, so they must agree in their class and in having a bias"
            )
        name = destination.path
        if source.rows is not None or destination.part:
            parts = "_".join(pair.source.part or pair.destination.part or "" for pair in own)
            name = f"{name.removesuffix('_')}.{parts}"
        setting = {
            "name": name or "model",
            "variant": option.variant,
            "bias": option.bias,
            "affine": option.affine,
            "stack_index": destination.level or None,
        }
        return {key: value for key, value in setting.items() if value is not None}

    def _wire(self, pair: Pair, setting: Mapping[str, Any]) -> None:
        source, destination, _ = pair
        layout, option = self._problem.layout, self._problem.option(source, destination)
        layer = source.layer.copy()
        layer.name = setting["batchnorm" if source.folded_into else "name"]
        layer.attributes["stack_index"] = level = setting.get("stack_index")
        dtype = next(iter(layer.tensors.values())).tensor.dtype
        for role, slot in destination.slots.items():
            name, shape = option.parameters[role]
            if level and layer.kind in RECURRENT:
                name = name.replace("_l0", f"_l{level}")
            rows = source.rows or (range(shape[output_axis(layout)]) if destination.part else None)
            own_type = layer.tensors[role].tensor.dtype if role in layer.tensors else dtype
            self._wires.append(_Wire(layout.key(layer, name), slot, shape, own_type, rows, destination.index))
        if option.is_tied:
            self.rules.append({"drop": literal_pattern(layout.key(layer, layout.names["linear"]["weight"]))})
        if layer.kind == "batch_norm" and layout.name == "pytorch":
            key = layout.key(layer, BATCH_COUNTER)
            if counter := destination.counter:
                self._wires.append(_Wire(key, counter, (), counter.dtype))
            else:
                self.rules.append({"drop": literal_pattern(key)})

    def _rule(self, wires: list[_Wire]) -> dict[str, Any]:
        if len({wire.key for wire in wires}) == 1:
            wires.sort(key=lambda wire: wire.rows.start if wire.rows else 0)
        else:
            wires.sort(key=lambda wire: wire.place)
        keys, slots = dict.fromkeys(wire.key for wire in wires), dict.fromkeys(wire.slot for wire in wires)
        steps = [
            self._steps(wire, fused=sum(other.slot is wire.slot for other in wires) > 1) for wire in wires
        ]
        if not _lie_in_order(wires) or any(step != steps[0] for step in steps):
            raise MatchError(
                f"{wires[0].slot.key!r} holds its query, key and value rows otherwise than the ONNX model"
            )
        sources = [literal_pattern(key) for key in keys]
        targets = [literal_pattern(slot.key) for slot in slots]
        rule: dict[str, Any] = {"from": sources if len(keys) > 1 else sources[0]}
        axis = output_axis(self._problem.layout)
        if len(keys) > 1:
            rule["concat"] = {"axis": axis}
        if len(slots) > 1:
            rule["split"] = {
                "axis": axis,
                "sizes": [sum(len(w.rows or ()) for w in wires if w.slot is slot) for slot in slots],
            }
        if steps[0]:
            rule["ops"] = steps[0]
        rule["to"] = targets if len(slots) > 1 else targets[0]
        return rule

    def _steps(self, wire: _Wire, fused: bool = False) -> list[dict[str, Any]]:
        slot = wire.slot
        steps: list[dict[str, Any]] = []
        if not fused and wire.shape != slot.shape:
            steps.append({"reshape": list(slot.shape)})
        # The config's `dtype` leaves integers and scalars alone.
        will_be = self._dtype if self._dtype and wire.dtype.is_float and slot.shape else wire.dtype
        is_right = will_be == slot.dtype or (self._overrides and slot.dtype.is_float)
        return steps if is_right else [*steps, {"cast": slot.dtype.name}]


def _lie_in_order(wires: Sequence[_Wire]) -> bool:
    """Whether joining the parameters and cutting the result gives each slot its rows."""
    for first, second in pairwise(wires):
        rows_go_on = first.rows and second.rows and first.rows.stop == second.rows.start
        if first.key == second.key and not rows_go_on:
            return False
        if first.slot is second.slot and first.place + 1 != second.place:
            return False
    return _are_grouped([wire.key for wire in wires]) and _are_grouped([wire.slot for wire in wires])


def _are_grouped(items: Sequence[object]) -> bool:
    """Whether equal items all stand side by side."""
    return len(list(groupby(items))) == len(set(items))
