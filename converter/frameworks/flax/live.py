"""A live Flax NNX model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import unflatten_dict

from converter.frameworks import convs
from converter.layers.layer import CONVS, RECURRENT
from converter.layers.padding import extents
from converter.mapping.target import Module
from converter.proof.calling import Watcher, bind, joined, watching_classes
from converter.proof.live import LiveModel, Survey, kind_of
from converter.tensor import Array

_KINDS = {
    "conv": nnx.Conv,
    "conv_transpose": nnx.ConvTranspose,
    "linear": (nnx.Linear, nnx.LinearGeneral),
    "batch_norm": nnx.BatchNorm,
    "layer_norm": nnx.LayerNorm,
    "instance_norm": getattr(nnx, "InstanceNorm", ()),
    "group_norm": nnx.GroupNorm,
    "rms_norm": nnx.RMSNorm,
    "prelu": getattr(nnx, "PReLU", ()),
    "embedding": nnx.Embed,
    "lstm": (nnx.LSTMCell, nnx.OptimizedLSTMCell),
    "gru": nnx.GRUCell,
    "rnn": nnx.SimpleCell,
}
_CONTAINERS = tuple(getattr(nnx, name) for name in ("List", "Dict") if hasattr(nnx, name))
# An attribute, since NNX's transforms call copies of the modules.
_PATH = "weightport_path"


class FlaxModel(LiveModel):
    """A parameter's handle is its path, as a tuple."""

    layout = "flax"

    def _survey(self) -> Survey:
        found = []
        for steps, _ in nnx.to_flat_state(nnx.state(self.model, nnx.Not(nnx.RngState))):
            # NNX sorts its state, but attributes remember the order of definition.
            node, order, owner = self.model, [], ("", self.model)
            for depth, step in enumerate(steps):
                is_layer = isinstance(node, nnx.Module) and not isinstance(node, _CONTAINERS)
                if is_layer and kind_of(owner[1], _KINDS) not in RECURRENT:
                    owner = joined(*steps[:depth]), node
                order.append(step if isinstance(step, int) else list(_members(node)).index(step))
                node = _child(node, step)
            found.append((order, steps, owner, node))
        survey = Survey()
        for _, steps, (path, module), variable in sorted(found, key=lambda item: item[0]):
            if hasattr(_value(variable), "dtype"):
                survey.add_module(path, module, _describe)
                survey.add(
                    joined(*steps), variable, steps, not isinstance(variable, nnx.Param | nnx.BatchStat)
                )
        return survey

    def _read(self, handle: Any) -> Any:
        return _value(_follow(self.model, handle))

    def _like(self, array: Array, old: Any) -> Any:
        return jax.device_put(array, old.sharding if getattr(old, "committed", False) else None)

    def _write(self, handles: Sequence[Any], values: Sequence[Any]) -> None:
        nnx.update(self.model, unflatten_dict(dict(zip(handles, values))))

    def _forward(self, inputs: Mapping[str, Any], watch: Watcher | None) -> Any:
        # A clone shares the arrays, and takes every change of mode and state.
        clone = nnx.clone(self.model)
        clone.eval()
        for steps, module in nnx.iter_graph(clone):
            if watch and joined(*steps) in self.survey.objects:
                setattr(module, _PATH, joined(*steps))
        args, kwargs = bind(clone, {name: jnp.asarray(array) for name, array in inputs.items()})
        with watching_classes(self.survey.objects.values(), lambda m: getattr(m, _PATH, None), watch):
            return clone(*args, **kwargs)

    def _ways_to_trace(self) -> Iterator[Callable[[Mapping[str, Array], Watcher], Any]]:
        yield self._forward_without_data
        yield self._forward

    def _is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array | np.ndarray)

    def _to_numpy(self, value: Any) -> Array | None:
        return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _members(node: Any) -> Mapping[str, Any]:
    members: Mapping[str, Any] = node if isinstance(node, Mapping) else vars(node)
    return members


def _child(node: Any, step: str | int) -> Any:
    return node[step] if isinstance(step, int) or isinstance(node, Mapping) else getattr(node, step)


def _follow(node: Any, steps: Sequence[str | int]) -> Any:
    for step in steps:
        node = _child(node, step)
    return node


def _value(variable: Any) -> Any:
    return next(iter(jax.tree.leaves(variable)), None)


def _describe(module: Any) -> Module:
    kind = kind_of(module, _KINDS)
    if kind in CONVS:
        variant = "transpose_kernel" if getattr(module, "transpose_kernel", False) else None
        return Module(kind, _conv_attributes(module, kind == "conv_transpose"), variant)
    if kind == "group_norm":
        return Module(kind, {"epsilon": module.epsilon, "groups": module.num_groups})
    if kind and kind.endswith("_norm"):
        return Module(kind, {"epsilon": module.epsilon})
    if kind == "gru":
        return Module(kind, {"linear_before_reset": 1})
    return Module(kind, variant="optimized" if isinstance(module, nnx.OptimizedLSTMCell) else None)


def _conv_attributes(module: Any, transposed: bool) -> dict[str, Any]:
    kernel, padding = module.kernel_shape[:-2], module.padding
    rank = len(kernel)
    group = getattr(module, "feature_group_count", 1)
    attributes = convs.geometry(rank, module.strides, module.kernel_dilation, group)
    spans = extents(kernel, attributes["dilations"])
    if not transposed:
        attributes["input_dilations"] = convs.per_axis(module.input_dilation, rank)
    if not isinstance(padding, str):
        edges = [convs.per_axis(edge, 2) for edge in convs.per_axis(padding, rank)]
    elif transposed and padding.upper() in ("SAME", "VALID"):
        edges = [convs.transposed_edges(padding, *axis) for axis in zip(spans, attributes["strides"])]
    else:
        return attributes | convs.named_padding(padding, spans)
    if transposed:
        return attributes | convs.transposed_padding(edges, spans)
    return attributes | {"pads": tuple(edge[side] for side in (0, 1) for edge in edges)}
