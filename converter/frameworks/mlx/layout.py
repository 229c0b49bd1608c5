"""MLX: `model.load_weights(path)`, from safetensors or npz."""

from __future__ import annotations

from converter.frameworks.pytorch.layout import PyTorch
from converter.layers.layer import Layer
from converter.mapping.gates import Direction
from converter.mapping.layout import Layout, Parameters, spatial_axes
from converter.tensor import DType, Entry, steps


class Mlx(Layout):
    name = "mlx"
    title = "MLX"
    names = PyTorch.names
    metadata_format = "mlx"

    def conv_weight(self, layer: Layer, variant: str | None) -> Entry:
        spatial = spatial_axes(layer)
        if layer.kind == "conv_transpose" or len(spatial) > 2:
            self.refuse_groups(layer)
        order = [1, *spatial, 0] if layer.kind == "conv_transpose" else [0, *spatial, 1]
        return steps.transpose(layer.tensors["weight"], order)

    def unusual_settings(self, layer: Layer) -> list[str]:
        return ["pytorch_compatible=True"] if layer.kind == "group_norm" else []

    def loads(self, dtype: DType) -> bool:
        return dtype.bits in (16, 32)

    def cell(self, direction: Direction, variant: str | None) -> Parameters:
        direction.require_reset_after(self.title)
        if direction.kind != "rnn":
            direction.require_usual_activations(self.title)
        own, hidden = ("Wxh", "Whh") if direction.kind == "rnn" else ("Wx", "Wh")
        parameters = {own: direction.gates(direction.input), hidden: direction.gates(direction.hidden)}
        if direction.has_bias:
            parameters["b" if direction.kind == "gru" else "bias"] = direction.gates(direction.summed_bias())
            if direction.kind == "gru":
                parameters["bhn"] = direction.gates(direction.hidden_bias, "n")
        return parameters
