"""PyTorch: `model.load_state_dict(safetensors.torch.load_file(path))`."""

from __future__ import annotations

import re
from typing import ClassVar

from converter.layers.layer import Layer
from converter.mapping.gates import Direction
from converter.mapping.layout import TRANSPOSED, Layout, Parameters, role_names
from converter.tensor import DTYPES, Entry, steps

BATCH_COUNTER = "num_batches_tracked"

_STACKED = re.compile(r"(.*\.|)((?:weight|bias)_(?:ih|hh))_l([1-9]\d*)(_reverse|)", re.DOTALL)
_JOINED = re.compile(r"((?:.*\.|)(?:in|q|k|v)_proj)_(weight|bias)", re.DOTALL)


class PyTorch(Layout):
    name = "pytorch"
    title = "PyTorch"
    channels_last = False
    metadata_format = "pt"
    counters = (BATCH_COUNTER,)
    is_exporters_own = True
    names = role_names("weight", ("weight", "bias", "running_mean", "running_var"), "weight", "weight")
    # `cell` is LSTMCell and its kin. `transposed` is a linear layer that keeps its weight as [in, out].
    variants: ClassVar = {"linear": (TRANSPOSED,), **dict.fromkeys(["lstm", "gru", "rnn"], ("cell",))}
    # RMSNorm's default follows the type; this is float32's.
    epsilons: ClassVar = {**Layout.epsilons, "rms_norm": 1.1920929e-07}

    def parameters(self, layer: Layer, variant: str | None) -> Parameters:
        parameters = super().parameters(layer, variant)
        if layer.kind == "batch_norm":
            parameters[BATCH_COUNTER] = steps.fill(0, (), DTYPES["int64"])
        return parameters

    def conv_weight(self, layer: Layer, variant: str | None) -> Entry:
        return layer.tensors["weight"]

    def linear_weight(self, layer: Layer, variant: str | None) -> Entry:
        return steps.transpose(layer.tensors["weight"]) if variant else layer.tensors["weight"]

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        direction.require_reset_after(self.title)
        direction.require_usual_activations(self.title)
        entries = {"weight_ih": direction.input, "weight_hh": direction.hidden}
        if direction.has_bias:
            entries |= {"bias_ih": direction.input_bias, "bias_hh": direction.hidden_bias}
        level = "" if variant else f"_l{direction.layer.attributes.get('stack_index', 0)}"
        return {name + level: direction.gates(entry) for name, entry in entries.items()}

    def recurrent_name(self, name: str, layer: Layer, direction: int, count: int) -> str:
        return f"{name}_reverse" if direction else name

    def module_name(self, layer: Layer) -> str:
        return layer.name

    def dotted(self, name: str) -> str:
        if stacked := _STACKED.fullmatch(name):
            return stacked.expand(r"\1\3.\2_l0\4")
        return joined.expand(r"\1.\2") if (joined := _JOINED.fullmatch(name)) else name

    def key(self, layer: Layer, parameter: str) -> str:
        return layer.name + parameter if layer.name.endswith("_") else super().key(layer, parameter)
