"""What the user's own model code must do, where the framework's defaults would be wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from converter.graph import Op
from converter.layers import Layer, LayerUse, Network
from converter.layers.kinds.recurrent import has_default_activations
from converter.layers.layer import CONVS, NORMS, RECURRENT
from converter.layers.originals import is_worked_out
from converter.layers.padding import SAME, Geometry
from converter.mapping.layout import Layout
from converter.mapping.plan import Uncalibrated
from converter.mapping.porting.unflattening import reshape_to_map
from converter.reader.convs import CONV_WEIGHT_INPUT
from converter.text import counted, elide, listed


def notes_for(
    network: Network, layers: Sequence[Layer], layout: Layout, uses: Mapping[Layer, LayerUse]
) -> list[str]:
    """`uses` lacks the layers whose input needs no word on the order of its channels."""
    grouped: dict[str, list[str]] = {}
    for layer in layers:
        for setting in _settings(layer, uses.get(layer), layout):
            grouped.setdefault(setting, []).append(elide(layer.name, 40))
    for op in network.graph.ops:
        if op.type == "HardSigmoid" and (setting := _hard_sigmoid(op)):
            grouped.setdefault(setting, []).append(elide(op.name, 40))
    notes = [f"  {setting}: {listed(names, 2)}" for setting, names in grouped.items()]
    if notes:
        notes.insert(0, f"Your {layout.title} model must differ from the defaults in:")
    if restored := sum("restored" in layer.attributes for layer in layers):
        notes.append(
            Uncalibrated(
                f"Restored {counted(restored, 'folded batch norm')}: exact for inference, but their trained "
                "statistics are gone, so keep them in inference mode when you fine-tune"
            )
        )
    if any("restored" in layer.attributes and layer.attributes["epsilon"] is None for layer in layers):
        notes.append(
            "A large scale and variance make them hold for any epsilon; "
            "with --batchnorm-epsilon, both are near 1, as training needs"
        )
    inside = {op for use in network.uses for op in use.ops}
    strays = [
        op.name
        for op in network.graph.ops
        if op not in inside and (op.type in CONV_WEIGHT_INPUT or op.type.lower() in RECURRENT)
    ]
    if strays:
        notes.append(f"The weights of {listed(strays, 2)} are computed, so their parts keep ONNX's layout")
    written = set(layers)
    worked_out = [
        use.layer.name
        for use in network.uses
        if use.layer in written
        and is_worked_out(use)
        and not (use.is_custom_module and layout.is_exporters_own)
    ]
    if worked_out:
        notes.append(
            f"The file computes the weights of {listed(worked_out, 2)}; plain layers get the results"
        )
    if network.graph.dequantized:
        notes.append(
            f"Dequantised {counted(len(network.graph.dequantized), 'tensor')}; activations stay floats"
        )
    return notes


def _hard_sigmoid(op: Op) -> str:
    """Every framework's own has the slope 1/6, and ONNX's by default 0.2."""
    line = op.attributes.get("alpha", 0.2), op.attributes.get("beta", 0.5)
    if not all(isinstance(number, float) for number in line) or (round(line[0] * 6, 3), line[1]) == (1, 0.5):
        return ""
    return f"hard sigmoid as clip({line[0]:.4g} x + {line[1]:.4g}, 0, 1) (default x / 6 + 0.5)"


def _settings(layer: Layer, use: LayerUse | None, layout: Layout) -> Iterator[str]:
    stated = layer.attributes
    if layer.kind in NORMS and stated["epsilon"] not in (None, layout.epsilons[layer.kind]):
        yield f"{layer.kind} epsilon {stated['epsilon']:g} (default {layout.epsilons[layer.kind]:g})"
    if stated.get("training_mode"):
        yield "normalise by each batch's own statistics, as in training"
    if "axis" in stated:
        yield f"normalise over the axes from {stated['axis']} on"
    yield from layout.unusual_settings(layer)
    if layer.kind in CONVS:
        yield from _padding(layer, layout)
    if layer.kind in RECURRENT:
        yield from _recurrent_settings(layer)
    if use and use.input.flattened_channels_last and layer.kind == "linear" and not layout.channels_last:
        yield "move the channels last before flattening the input, or set `flatten: channels_first`"
    if use and use.input.has_mixed_axes and layer.kind in ("linear", *RECURRENT) and layout.channels_last:
        yield "move the input's channels to where ONNX has them, and flatten in the same order"
    if use and layout.channels_last and reshape_to_map(use):
        yield "reshape the input with its channels first, and only then move them last"


def _recurrent_settings(layer: Layer) -> Iterator[str]:
    stated = layer.attributes
    if stated["direction"] == "reverse":
        yield "run over the sequence backwards"
    if not has_default_activations(layer):
        yield f"activations {', '.join(stated['activations'])}"
    if stated.get("linear_before_reset") == 0:
        yield "reset_after=False"


def _padding(layer: Layer, layout: Layout) -> Iterator[str]:
    geometry = Geometry(layer)
    pads = geometry.pads(layer.attributes)
    mode = layer.attributes["auto_pad"]
    if pads is None:
        is_same = mode == "SAME_UPPER"
    else:
        is_same = pads == geometry.pads({**layer.attributes, **SAME, "output_shape": None})
    if layout.offers_same and is_same:
        if layout.default_padding != "same" and (pads is None or any(pads)):
            yield 'padding "same"'
    elif pads is None or (layer.attributes["output_shape"] and min(pads) < 0):
        output = layer.attributes["output_shape"]
        yield (
            f"padding that gives the output size {list(output)}"
            if output
            else f"padding as ONNX's {mode}, which depends on the input's size"
        )
    elif not any(pads):
        if layout.default_padding == "same":
            yield 'padding "valid"'
    else:
        begins, ends = list(pads[: len(pads) // 2]), list(pads[len(pads) // 2 :])
        amount = f"{begins}" if begins == ends else f"{begins} before and {ends} after"
        if layout.offers_same:
            yield f'explicit padding {amount} (not "same", which would be silently wrong)'
        else:
            yield f"padding {amount}"
    if any(layer.attributes["output_padding"] or ()):
        yield f"output padding {list(layer.attributes['output_padding'])}"
