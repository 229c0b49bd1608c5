"""`converter.load_into`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from converter.api.flattening import other_orders
from converter.api.load import load
from converter.errors import MatchError
from converter.frameworks.adapting import adapt
from converter.layers import Layer, find_layers
from converter.mapping.config import ConfigSource, load_config
from converter.mapping.matching import Match, match_target, plan_for_match
from converter.mapping.target import Target
from converter.proof.inputs import make_inputs
from converter.proof.settings import differences
from converter.reader import Model, ModelSource
from converter.tensor import Array

_REMEDY = (
    "give your layers the ONNX model's settings; if a step beside them makes up the difference, "
    "convert with --like instead, and verify"
)


def load_into(target: object, model: ModelSource, *, config: ConfigSource | None = None) -> Match:
    """Fill a live PyTorch, Keras, Flax NNX or MLX model with an ONNX model's weights: wholly, or not at all.

    The target is run in inference mode, to learn the order of its calls, and of its flattened feature maps.

    Args:
        target: the user's model.
        model: a path, an `hf://` address, bytes, or a loaded Model.
        config: its `layers` settle or override pairings, and its `drop` rules leave weights out.

    Raises:
        MatchError: if the pairing is not certain, or a layer's settings differ in a way that no weights mend.
    """
    live = adapt(target)
    settings = load_config(config, layout=live.layout)
    loaded = load(model)
    loaded.check_files()
    described = live.describe(loaded)
    found = match_target(loaded, described, settings)
    if problems := [
        f"{loaded.label} and {described.label}: {problem}" for problem in _conflicts(found, loaded)
    ]:
        raise MatchError(*dict.fromkeys(problems), _REMEDY)
    arrays = _arrays(loaded, described, found)
    if corrections := list(other_orders(live, loaded, found, arrays)):
        for selector, key, value in corrections:
            found.data["layers"][selector][key] = value
        arrays = _arrays(loaded, described, found)
    live.assign(arrays)
    return found


def _arrays(model: Model, target: Target, found: Match) -> dict[str, Array]:
    return {key: tensor.numpy() for key, tensor in plan_for_match(model, target, found).tensors.items()}


def _conflicts(found: Match, model: Model) -> Iterator[str]:
    observed = {call.path: call.input_shape for call in reversed(found.calls or ())}

    @cache
    def as_traced() -> dict[str, Layer]:
        shapes = {name: array.shape for name, array in make_inputs(model).items()}
        return {use.layer.output: use.layer for use in find_layers(model, shapes).uses}

    for source, destination, _ in found.pairs:
        layer, module, seen = source.layer, destination.module, observed.get(destination.path)
        if module is None or source.folded_into:
            continue
        conflicts = [difference for difference in differences(layer, module, seen) if not difference.fixable]
        if conflicts and seen and layer.kind == "conv" and not any(module.attributes.get("pads", [1])):
            # Whether the model pads before the conv shows only at the input size that it was run on.
            conflicts = differences(as_traced().get(layer.output, layer), module, seen) and conflicts
        yield from (
            f"layer {destination.path!r} (ONNX node {layer.nodes[0]!r}): {each}" for each in conflicts
        )
