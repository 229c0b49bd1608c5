"""Folds batch norms, restores folded ones, and moves them to another epsilon. Layers change in place."""

from __future__ import annotations

from converter.layers import Layer, LayerUse, Network
from converter.layers.entries import filled
from converter.layers.layer import CONVS
from converter.tensor import DTYPES, Entry, steps

# Beside the square of this, an epsilon of 1e-3 is lost in float32's rounding. It is the largest power
# of two whose square float16 holds.
_LARGE_DEVIATION = 128


def norms_after(network: Network) -> dict[LayerUse, LayerUse]:
    """For each conv or linear layer, the batch norm that alone reads its output, if there is one."""
    norms = {use.ops[0]: use for use in network.uses if use.layer.kind == "batch_norm"}
    pairs = {}
    for use in network.uses:
        reader = use.output.sole_reader() if can_absorb_norm(use) else None
        norm = norms.get(reader[0]) if reader else None
        # A batch norm works on axis 1, and a linear layer on the last.
        on_outputs = use.layer.kind in CONVS or use.output.rank == 2 or use.layer.op_type == "Gemm"
        if not norm or norm.layer.attributes.get("training_mode"):
            continue
        if on_outputs and norm.layer.tensors["mean"].tensor.size == use.layer.output_channels:
            pairs[use] = norm
    return pairs


def can_absorb_norm(use: LayerUse) -> bool:
    return use.layer.kind in (*CONVS, "linear") and not use.layer.attributes.get("activation")


def restore(layer: Layer, name: str, epsilon: float | None, takes_bias: bool) -> Layer:
    """A batch norm that changes nothing, or only adds the layer's bias in the layer's stead.

    With no `epsilon`, it does so whichever one the user's model has.
    """
    dtype, shape = layer.tensors["weight"].tensor.dtype, [layer.output_channels]
    dtype = dtype if dtype.bits >= 16 else DTYPES["float32"]
    bias = layer.tensors.pop("bias", None) if takes_bias else None
    scale, variance = (_LARGE_DEVIATION, _LARGE_DEVIATION**2) if epsilon is None else (1, 1 - epsilon)
    tensors = {
        "weight": steps.fill(scale, shape, dtype),
        "bias": bias or steps.fill(0, shape, dtype),
        "mean": steps.fill(0, shape, dtype),
        "variance": steps.fill(variance, shape, dtype),
    }
    norm = Layer("batch_norm", layer.op_type, tensors, {"epsilon": epsilon, "restored": True})
    norm.name, norm.nodes = name, layer.nodes
    return norm


def is_spelled_out(use: LayerUse) -> bool:
    """Whether the file has only the batch norm's arithmetic, and so no epsilon."""
    return use.ops[0].type != "BatchNormalization"


def outweigh_epsilon(norm: Layer) -> None:
    """Move the variance into the weight, and make both so large that no epsilon matters."""
    if "weight" not in norm.tensors:
        return
    weight, variance = norm.tensors["weight"], norm.tensors["variance"]
    scaled = steps.scale(weight, _LARGE_DEVIATION)
    if variance.sources:
        scaled = steps.divide(scaled, steps.function(steps.add(variance, norm.attributes["epsilon"]), "sqrt"))
    norm.tensors["weight"] = steps.worded(scaled, "scale to outweigh any epsilon", weight)
    norm.tensors["variance"] = filled(weight, _LARGE_DEVIATION**2)
    norm.attributes["epsilon"] = None


def move_bias_into(layer: Layer, norm: Layer) -> None:
    bias, mean = layer.tensors.pop("bias"), norm.tensors["mean"]
    norm.tensors["mean"] = steps.subtract(mean, bias).labelled("subtract the layer's bias", mean)


def set_epsilon(norm: Layer, epsilon: float) -> None:
    """Adjust the variance. Where that would cancel most of its digits, the weight makes up instead."""
    own, tensors = norm.attributes["epsilon"], norm.tensors
    if own == epsilon:
        return
    norm.attributes["epsilon"] = epsilon
    change, variance, label = own - epsilon, tensors["variance"], f"compensate for epsilon {epsilon:g}"
    if "weight" not in tensors and variance.tensor.dtype.bits <= 32:
        variance = steps.cast(variance, DTYPES["float32"], fixes_type=True)
    if "weight" not in tensors or change > 0:
        tensors["variance"] = steps.worded(steps.add(variance, change), label, variance)
        return
    spread = steps.add(variance, own)
    sign = steps.function(steps.subtract(spread, epsilon), "sign")
    has_room = steps.minimum(steps.add(sign, 1), 1)
    adjusted = steps.add(variance, steps.scale(has_room, change))
    factor = steps.function(steps.divide(steps.add(adjusted, epsilon), spread), "sqrt")
    tensors["variance"] = steps.worded(adjusted, label, variance)
    tensors["weight"] = steps.worded(steps.scale(tensors["weight"], factor), label, tensors["weight"])


def fold(layer: Layer, norm: Layer) -> None:
    weight = layer.tensors["weight"]
    gamma, beta, mean, variance = (norm.tensors[role] for role in ("weight", "bias", "mean", "variance"))
    # Seen as [groups, inputs, outputs, rest], every kind of weight has its outputs in the same place.
    shape = weight.tensor.shape
    groups, inputs = (layer.attributes["group"], shape[0]) if layer.kind == "conv_transpose" else (1, 1)
    per_group = layer.output_channels // groups
    grouped = steps.reshape(weight, [groups, inputs // groups, per_group, -1])
    deviation = steps.function(steps.add(variance, norm.attributes["epsilon"]), "sqrt").labelled("", variance)
    factor = steps.reshape(steps.divide(gamma, deviation), [groups, 1, per_group, 1]).labelled("", gamma)
    label = f"fold in {norm.name!r}"
    layer.tensors["weight"] = steps.reshape(steps.scale(grouped, factor), shape).labelled(label, weight)
    bias = layer.tensors.get("bias") or filled(weight, 0, mean.tensor.shape)
    shifted = steps.add(steps.divide(steps.scale(steps.subtract(bias, mean), gamma), deviation), beta)
    sources = _sources(bias, gamma, beta, mean, variance)
    layer.tensors["bias"] = shifted.labelled(label, bias)._replace(sources=sources)


def _sources(*entries: Entry) -> tuple[str, ...]:
    return tuple(dict.fromkeys(source for entry in entries for source in entry.sources))
