"""A live MLX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from converter.frameworks.convs import geometry, per_axis
from converter.layers.layer import CONVS
from converter.mapping.target import Module
from converter.proof.calling import Watcher, bind, watching_classes
from converter.proof.live import LiveModel, Survey, kind_of
from converter.tensor import Array

_KINDS = {
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "linear": nn.Linear,
    "batch_norm": nn.BatchNorm,
    "layer_norm": nn.LayerNorm,
    "instance_norm": nn.InstanceNorm,
    "group_norm": nn.GroupNorm,
    "rms_norm": nn.RMSNorm,
    "prelu": nn.PReLU,
    "embedding": nn.Embedding,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn": nn.RNN,
}


class MlxModel(LiveModel):
    """A parameter's handle is its key."""

    layout = "mlx"

    def _survey(self) -> Survey:
        survey, modules = Survey(), dict(self.model.named_modules())
        for key, array in tree_flatten(self.model.parameters()):
            survey.add(key, array, key, optional=False)
            if key in survey.parameters:
                path = key
                while path and path not in modules:
                    path = path.rpartition(".")[0]
                survey.add_module(path, modules[path], _describe)
        return survey

    def _read(self, handle: Any) -> Any:
        value = self.model
        for step in handle.split("."):
            value = value[step if isinstance(value, dict) else int(step)]
        return value

    def _like(self, array: Array, old: Any) -> Any:
        if old.dtype == mx.bfloat16:
            return mx.array(array.view(np.uint16)).view(mx.bfloat16)
        return mx.array(array, old.dtype)

    def _write(self, handles: Sequence[Any], values: Sequence[Any]) -> None:
        known = self.survey.parameters
        pairs = [
            (key, value) for first, value in zip(handles, values) for key in (first, *known[first].aliases)
        ]
        if pairs:
            self.model.update(tree_unflatten(pairs))

    def _forward(self, inputs: Mapping[str, Array], watch: Watcher | None) -> Any:
        args, kwargs = bind(
            self.model, {name: mx.array(np.array(a, order="C")) for name, a in inputs.items()}
        )
        paths = {id(module): path for path, module in self.survey.objects.items()}
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "_training", module.training)
            stack.callback(self.model.update, self.model.parameters())
            self.model.eval()
            with watching_classes(self.survey.objects.values(), lambda module: paths.get(id(module)), watch):
                return self.model(*args, **kwargs)

    def _is_array(self, value: Any) -> bool:
        return isinstance(value, mx.array)

    def _to_numpy(self, value: Any) -> Array | None:
        value = value.astype(mx.float32) if value.dtype == mx.bfloat16 else value
        try:
            mx.eval(value)
        except ValueError:  # Inside mx.compile.
            return None
        return np.array(value)


def _describe(module: Any) -> Module:
    kind = kind_of(module, _KINDS)
    attributes: dict[str, Any] = {}
    if kind in CONVS:
        rank = module.weight.ndim - 2
        attributes = geometry(rank, module.stride, module.dilation, getattr(module, "groups", 1))
        attributes["pads"] = per_axis(module.padding, rank) * 2
        if kind == "conv_transpose":
            attributes["output_padding"] = per_axis(getattr(module, "output_padding", 0), rank)
    elif kind and kind.endswith("_norm"):
        attributes["epsilon"] = module.eps
        if kind == "group_norm":
            attributes |= {"groups": module.num_groups, "interleaved": not module.pytorch_compatible}
    elif kind == "gru":
        attributes["linear_before_reset"] = 1
    return Module(kind, attributes)
