"""Folds batch norms, restores folded ones, and moves them to another epsilon. Layers change in place."""

from __future__ import annotations

from converter.layers import Layer, Network
from converter.layers.entries import filled
from converter.layers.kinds import Found
from converter.layers.layer import CONVS
from converter.tensor import DTYPES, Array, ops


def norms_after(network: Network) -> dict[Found, Found]:
    """For each conv or linear layer, the batch norm that alone reads its output, if there is one."""
    norms = {use.ops[0]: use for use in network.uses if use.layer.kind == "batch_norm"}
    pairs = {}
    for use in network.uses:
        reader = use.output.sole_reader() if can_absorb_norm(use) else None
        norm = norms.get(reader[0]) if reader else None
        # A batch norm works on axis 1, and a linear layer on the last.
        on_outputs = use.layer.kind in CONVS or use.output.rank == 2 or use.layer.op_type == "Gemm"
        if norm and on_outputs and norm.layer.tensors["mean"].tensor.size == use.layer.output_channels:
            pairs[use] = norm
    return pairs


def can_absorb_norm(use: Found) -> bool:
    return use.layer.kind in (*CONVS, "linear") and not use.layer.attributes.get("activation")


def restore(layer: Layer, name: str, epsilon: float, takes_bias: bool) -> Layer:
    """A batch norm that changes nothing, or only adds the layer's bias in the layer's stead."""
    weight, shape = layer.tensors["weight"], [layer.output_channels]
    bias = layer.tensors.pop("bias", None) if takes_bias else None
    tensors = {
        "weight": filled(weight, 1, shape),
        "bias": bias or filled(weight, 0, shape),
        "mean": filled(weight, 0, shape),
        "variance": filled(weight, 1 - epsilon, shape),
    }
    norm = Layer("batch_norm", layer.op_type, tensors, {"epsilon": epsilon, "restored": True})
    norm.name, norm.nodes = name, layer.nodes
    return norm


def move_bias_into(layer: Layer, norm: Layer) -> None:
    bias, mean = layer.tensors.pop("bias"), norm.tensors["mean"]
    shifted = ops.calculate(lambda old, added: old - added, mean.tensor, bias.tensor)
    norm.tensors["mean"] = mean.merged(shifted, "subtract the layer's bias", bias)


def set_epsilon(norm: Layer, epsilon: float) -> None:
    """Adjust the variance. Where that would cancel most of its digits, the weight makes up instead."""
    own, tensors = norm.attributes["epsilon"], norm.tensors
    if own == epsilon:
        return
    norm.attributes["epsilon"] = epsilon
    change, variance, step = own - epsilon, tensors["variance"], f"compensate for epsilon {epsilon:g}"
    if "weight" not in tensors:
        if variance.tensor.dtype.bits <= 32:
            # This step also keeps a later change of type away from the tensor.
            variance = variance.then(ops.cast(variance.tensor, DTYPES["float32"]), "cast to float32")
        tensors["variance"] = variance.then(ops.calculate(lambda old: old + change, variance.tensor), step)
        return

    def adjusted(old: Array) -> Array:
        new: Array = old + change * (old + own >= epsilon)
        return new

    def rescaled(gamma: Array, old: Array) -> Array:
        new: Array = gamma * ((adjusted(old) + epsilon) / (old + own)) ** 0.5
        return new

    tensors["variance"] = variance.then(ops.calculate(adjusted, variance.tensor), step)
    if change < 0:
        weight = tensors["weight"]
        tensors["weight"] = weight.then(ops.calculate(rescaled, weight.tensor, variance.tensor), step)


def fold(layer: Layer, norm: Layer) -> None:
    epsilon, weight = norm.attributes["epsilon"], layer.tensors["weight"]
    gamma, beta, mean, variance = (norm.tensors[role] for role in ("weight", "bias", "mean", "variance"))
    # Seen as [groups, inputs, outputs, rest], every kind of weight has its outputs in the same place.
    shape = weight.tensor.shape
    groups, inputs = (layer.attributes["group"], shape[0]) if layer.kind == "conv_transpose" else (1, 1)
    per_group = layer.output_channels // groups
    grouped = ops.reshape(weight.tensor, [groups, inputs // groups, per_group, -1])

    def scaled(data: Array, scale: Array, spread: Array) -> Array:
        product: Array = data * (scale / (spread + epsilon) ** 0.5).reshape(groups, 1, per_group, 1)
        return product

    def shifted(bias: Array, scale: Array, shift: Array, centre: Array, spread: Array) -> Array:
        total: Array = (bias - centre) * scale / (spread + epsilon) ** 0.5 + shift
        return total

    step = f"fold in {norm.name!r}"
    bias = layer.tensors.get("bias") or filled(weight, 0, mean.tensor.shape)
    folded = ops.calculate(scaled, grouped, gamma.tensor, variance.tensor, shape=grouped.shape)
    layer.tensors["weight"] = weight.merged(ops.reshape(folded, shape), step, gamma, variance)
    folded = ops.calculate(shifted, bias.tensor, gamma.tensor, beta.tensor, mean.tensor, variance.tensor)
    layer.tensors["bias"] = bias.merged(folded, step, gamma, beta, mean, variance)
