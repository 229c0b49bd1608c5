"""Flax: dotted paths into an NNX state, or into linen's variables."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from converter.layers.entries import is_filled_with
from converter.layers.layer import NORMS, Layer
from converter.mapping.gates import USUAL_ORDER, Direction
from converter.mapping.layout import Layout, Parameters, role_names, spatial_axes
from converter.mapping.target import Slot
from converter.tensor import Entry, Tensor, steps

_COLLECTIONS = ("params.", "batch_stats.")


class Flax(Layout):
    name = "flax"
    title = "Flax NNX"
    names = role_names("kernel", ("scale", "bias", "mean", "var"), "negative_slope", "embedding")
    variants: ClassVar = {"conv_transpose": ("transpose_kernel",), "lstm": ("optimized",)}
    epsilons: ClassVar = {**dict.fromkeys(NORMS, 1e-6), "batch_norm": 1e-5}
    default_padding = "same"
    offers_same = True
    metadata_format = "flax"
    direction_prefixes = ("forward_rnn.cell.", "backward_rnn.cell.")
    forget_gate: ClassVar[str] = "if_"

    def conv_weight(self, layer: Layer, variant: str | None) -> Entry:
        weight, spatial = layer.tensors["weight"], spatial_axes(layer)
        if layer.kind == "conv_transpose":
            self.refuse_groups(layer)
            if variant is None:
                return steps.transpose(steps.flip(weight, spatial), [*spatial, 0, 1])
        return steps.transpose(weight, [*spatial, 1, 0])

    def linear_weight(self, layer: Layer, variant: str | None) -> Entry:
        return steps.transpose(layer.tensors["weight"])

    def prelu_weight(self, layer: Layer) -> Entry:
        slope = super().prelu_weight(layer)
        return steps.reshape(slope, []) if slope.tensor.size == 1 else slope

    def unusual_settings(self, layer: Layer) -> list[str]:
        is_wide = layer.kind == "prelu" and layer.tensors["weight"].tensor.size > 1
        return ["a PReLU with a slope for each channel"] if is_wide else []

    def weights_in(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: each for name, each in tensors.items() if "rngs" not in re.split("[./]", name)}

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        direction.require_reset_after(self.title)
        if direction.kind == "lstm" and variant is None:
            return self.gate_by_gate(direction)
        if direction.kind == "gru" and not is_filled_with(direction.gates(direction.hidden_bias, "n"), 0):
            raise ValueError("Flax NNX's GRUCell has no place for the hidden bias of the n gate; linen's has")
        biased = "dense_h" if direction.kind == "lstm" else "dense_i"
        return {
            "dense_i.kernel": steps.transpose(direction.gates(direction.input)),
            "dense_h.kernel": steps.transpose(direction.gates(direction.hidden)),
            f"{biased}.bias": direction.gates(direction.summed_bias()),
        }

    def gate_by_gate(self, direction: Direction) -> Parameters:
        parameters = {}
        for gate in USUAL_ORDER[direction.kind]:
            own, hidden = ("i", "h") if direction.kind == "rnn" else (f"i{gate}", f"h{gate}")
            own = self.forget_gate if own == "if" else own
            parameters[f"{own}.kernel"] = steps.transpose(direction.gates(direction.input, gate))
            parameters[f"{hidden}.kernel"] = steps.transpose(direction.gates(direction.hidden, gate))
            biased = hidden if direction.kind == "lstm" else own
            parameters[f"{biased}.bias"] = direction.gates(direction.summed_bias(), gate)
        if direction.kind == "gru":
            parameters["hn.bias"] = direction.gates(direction.hidden_bias, "n")
        return parameters


class FlaxLinen(Flax):
    name = "flax-linen"
    title = "Flax linen"
    variants: ClassVar = {"conv_transpose": ("transpose_kernel",)}
    forget_gate = "if"
    spells_dots_as_underscores = True

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        direction.require_reset_after(self.title)
        return self.gate_by_gate(direction)

    def key(self, layer: Layer, parameter: str) -> str:
        collection = "batch_stats" if parameter in ("mean", "var") else "params"
        # linen names the members of a list `layers_0`, `layers_1` and so on.
        path = re.sub(r"\.(\d+)(?=\.)", r"_\1", super().key(layer, parameter))
        return f"{collection}.{path}"

    def norm_role(self, key: str) -> tuple[str, str | None]:
        path, role = super().norm_role(key)
        return path.partition(".")[2] if f"{path}.".startswith(_COLLECTIONS) else path, role

    def own_template(self, slots: Sequence[Slot], attributes: Mapping[str, Mapping[str, str]]) -> list[Slot]:
        is_own = all(slot.name.startswith(_COLLECTIONS) for slot in slots)
        return [slot._replace(name=slot.name.partition(".")[2]) for slot in slots] if is_own else []
