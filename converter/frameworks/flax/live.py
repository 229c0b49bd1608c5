"""A live Flax NNX model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import unflatten_dict

from converter.frameworks.flax.arrays import JaxModel
from converter.frameworks.flax.convs import conv_attributes
from converter.frameworks.flax.layout import Flax
from converter.layers.layer import CONVS, RECURRENT
from converter.mapping.target import Module
from converter.proof.calling import Watcher, bind, inference_keywords, joined, replaced, watching_classes
from converter.proof.members import member
from converter.proof.survey import Survey, kind_of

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


class FlaxModel(JaxModel):
    """A parameter's handle is its path, as a tuple."""

    layout = Flax()
    has_parts = True
    _is_watched = False

    def _children(self, module: Any) -> Mapping[str, Any]:
        modules = ((name, child) for name, child in vars(module).items() if isinstance(child, nnx.Module))
        return {name: child for name, child in modules if not isinstance(child, _CONTAINERS)}

    def call(self, tensors: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> Any:
        """The arrays in `state` stand in for the parameters with those keys."""
        # A clone shares the arrays, and takes every change of mode and state.
        clone = nnx.clone(self.model)
        clone.eval()
        if state:
            known = self.survey.parameters
            nnx.update(clone, unflatten_dict({known[key].handle: value for key, value in state.items()}))
        for steps, module in nnx.iter_graph(clone) if self._is_watched else ():
            if joined(*steps) in self.survey.objects:
                setattr(module, _PATH, joined(*steps))
        args, kwargs = bind(self.signature(), tensors)
        return member(clone, self.part)(*args, **inference_keywords(self.signature()) | kwargs)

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

    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None:
        nnx.update(self.model, unflatten_dict(dict(zip(handles, values))))

    @contextmanager
    def _watching(self, watch: Watcher) -> Iterator[None]:
        modules = self.survey.objects.values()
        with replaced(self, "_is_watched", True), watching_classes(modules, _path_of, watch):
            yield


def _path_of(module: Any) -> str | None:
    return getattr(module, _PATH, None)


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
        kernel = module.kernel_shape[:-2]
        return Module(kind, conv_attributes(module, kernel, kind == "conv_transpose"), variant)
    if kind == "group_norm":
        return Module(kind, {"epsilon": module.epsilon, "groups": module.num_groups})
    if kind and kind.endswith("_norm"):
        return Module(kind, {"epsilon": module.epsilon})
    if kind == "gru":
        return Module(kind, {"linear_before_reset": 1})
    return Module(kind, variant="optimized" if isinstance(module, nnx.OptimizedLSTMCell) else None)
