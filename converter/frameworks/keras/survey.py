"""Finds a Keras model's layers and variables, and names them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from converter.frameworks import convs
from converter.layers.layer import CONVS
from converter.layers.padding import extents
from converter.mapping.target import Module
from converter.proof.calling import joined, leaves
from converter.proof.survey import Survey, kind_of
from converter.text import Namer

_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_KINDS = {
    "conv": (layers.Conv1D, layers.Conv2D, layers.Conv3D, *_DEPTHWISE),
    "conv_transpose": (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    "linear": (layers.Dense, layers.EinsumDense),
    "batch_norm": layers.BatchNormalization,
    "layer_norm": layers.LayerNormalization,
    "group_norm": layers.GroupNormalization,
    "rms_norm": getattr(layers, "RMSNormalization", ()),
    "prelu": layers.PReLU,
    "embedding": layers.Embedding,
    "lstm": layers.LSTMCell,
    "gru": layers.GRUCell,
    "rnn": layers.SimpleRNNCell,
}


def survey_of(model: Any) -> Survey:
    survey, seen = Survey(), set()
    namer = Namer(survey.parameters)
    for path, layer in walk(model, "", set()):
        if isinstance(layer, _SEPARABLE):
            _add_separable(survey, path, layer)
            continue
        for name, variable in _own_variables(layer):
            if id(variable) not in seen:
                seen.add(id(variable))
                kind = survey.add_module(path, layer, _describe).kind
                is_buffer = not kind and layer.trainable and not variable.trainable
                optional = is_buffer and not name.startswith("moving_")
                survey.add(namer.distinct(joined(path, name)), variable, variable, optional)
    return survey


def walk(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each layer once, under the first path that reaches it. Recurrent layers count as one."""
    if id(layer) in seen:
        return
    seen.add(id(layer))
    yield path, layer
    if _cell(layer) is not layer:
        return
    children = list(layer._flatten_layers(include_self=False, recursive=False))
    names: dict[int, str] = {}
    if not isinstance(layer, keras.Function | keras.Sequential):
        # Public names win. Keras's own lists, such as `_layers`, name nothing.
        attributes = {**getattr(layer, "_modules", {}), **vars(layer)}
        for name in sorted(attributes.keys() - {"_layers", "_modules"}, key=lambda n: (n[0] == "_", n)):
            for place, child in leaves(
                attributes[name], lambda v: isinstance(v, keras.Layer), name.lstrip("_")
            ):
                names.setdefault(id(child), place)
    for child in children:
        yield from walk(child, joined(path, names.get(id(child), child.name)), seen)


def _cell(layer: Any) -> Any:
    """The stock cell of a recurrent layer, or else the layer itself."""
    inner = layer.forward_layer if isinstance(layer, layers.Bidirectional) else layer
    stock = layers.LSTMCell | layers.GRUCell | layers.SimpleRNNCell
    return inner.cell if isinstance(inner, layers.RNN) and isinstance(inner.cell, stock) else layer


def _own_variables(layer: Any) -> list[tuple[str, Any]]:
    if _cell(layer) is not layer:
        both = isinstance(layer, layers.Bidirectional)
        sides = {"forward": layer.forward_layer, "backward": layer.backward_layer} if both else {"": layer}
        return [(joined(side, v.name), v) for side, inner in sides.items() for v in inner.cell.weights]
    variables = [*layer._trainable_variables, *layer._non_trainable_variables]
    if _kind(layer):
        return [(variable.name, variable) for variable in variables]
    # An unnamed weight is `variable_7`; its attribute says more.
    names = {id(value): name for name, value in vars(layer).items()}
    return [(names.get(id(v), v.name) if v.name.startswith("variable") else v.name, v) for v in variables]


def _add_separable(survey: Survey, path: str, layer: Any) -> None:
    """In ONNX, it is two convs."""
    depthwise = _conv_attributes(layer, transposed=False) | {"group": layer.depthwise_kernel.shape[-2]}
    pointwise = {"channels_last": depthwise["channels_last"]}
    for part, module, variables in (
        ("depthwise", Module("conv", depthwise, "depthwise"), {"kernel": layer.depthwise_kernel}),
        ("pointwise", Module("conv", pointwise), {"kernel": layer.pointwise_kernel, "bias": layer.bias}),
    ):
        own = joined(path, part)
        survey.modules[own], survey.objects[own] = module, layer
        for name, variable in variables.items():
            if variable is not None:
                survey.add(joined(own, name), variable, variable, optional=False)


def _kind(layer: Any) -> str | None:
    return kind_of(_cell(layer), _KINDS)


def _describe(layer: Any) -> Module:
    kind = _kind(layer)
    if kind in CONVS:
        variant = "depthwise" if isinstance(layer, _DEPTHWISE) else None
        return Module(kind, _conv_attributes(layer, kind == "conv_transpose"), variant)
    if kind == "group_norm":
        if layer.get_config()["groups"] == -1 or layer.groups == layer.weights[0].shape[0]:
            return Module("instance_norm", {"epsilon": layer.epsilon})
        return Module(kind, {"epsilon": layer.epsilon, "groups": layer.groups})
    if kind and kind.endswith("_norm"):
        return Module(kind, {"epsilon": layer.epsilon})
    if kind == "gru":
        return Module(kind, {"linear_before_reset": int(_cell(layer).reset_after)})
    return Module(kind)


def _conv_attributes(layer: Any, transposed: bool) -> dict[str, Any]:
    rank = len(layer.kernel_size)
    group = layer.kernel.shape[-2] if isinstance(layer, _DEPTHWISE) else getattr(layer, "groups", 1)
    attributes = convs.geometry(rank, layer.strides, layer.dilation_rate, group)
    attributes["channels_last"] = layer.data_format == "channels_last"
    spans = extents(layer.kernel_size, attributes["dilations"])
    if not transposed:
        return attributes | convs.named_padding(layer.padding, spans)
    axes = zip(spans, attributes["strides"], layer.output_padding or (None,) * rank)
    edges = [convs.transposed_edges(layer.padding, *axis) for axis in axes]
    return attributes | convs.transposed_padding(edges, spans)
