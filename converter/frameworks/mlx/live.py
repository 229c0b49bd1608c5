"""A live MLX model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from converter.frameworks.convs import geometry, per_axis
from converter.frameworks.mlx.layout import Mlx
from converter.layers.layer import CONVS
from converter.mapping.target import Module
from converter.proof import noise
from converter.proof.live import LiveModel
from converter.proof.survey import Survey, kind_of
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

    layout = Mlx()
    has_parts = True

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

    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None:
        known = self.survey.parameters
        pairs = [
            (key, value) for first, value in zip(handles, values) for key in (first, *known[first].aliases)
        ]
        if pairs:
            self.model.update(tree_unflatten(pairs))

    def _children(self, module: Any) -> Mapping[str, Any]:
        return {name: child for name, child in module.items() if isinstance(child, nn.Module)}

    def _to_tensor(self, array: Array) -> Any:
        return mx.array(array)

    def _enter_inference(self, stack: ExitStack) -> None:
        for module in self.model.modules():
            stack.callback(setattr, module, "_training", module.training)
            # A module is a dict of its arrays, to which a call may add.
            stack.callback(_restore, module, dict(module))
        stack.callback(self.model.update, self.model.parameters())
        self.model.eval()

    def _draws(self) -> Iterable[tuple[Any, str, Callable[..., Any]]]:
        def normal(shape: Any = (), dtype: Any = None, loc: Any = None, scale: Any = None, **_: Any) -> Any:
            drawn = mx.array(noise.normal(shape), dtype)
            return drawn * (1 if scale is None else scale) + (0 if loc is None else loc)

        def uniform(low: Any = 0, high: Any = 1, shape: Any = (), dtype: Any = None, **_: Any) -> Any:
            return mx.array(noise.uniform(shape), dtype) * (high - low) + low

        return [(mx.random, "normal", normal), (mx.random, "uniform", uniform)]

    def is_array(self, value: Any) -> bool:
        return isinstance(value, mx.array)

    def to_numpy(self, value: Any) -> Array | None:
        value = value.astype(mx.float32) if value.dtype in (mx.bfloat16, mx.float16) else value
        try:
            mx.eval(value)
        except ValueError:  # Inside mx.compile.
            return None
        return np.array(value)


def _restore(module: Any, members: dict[str, Any]) -> None:
    dict.clear(module)
    dict.update(module, members)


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
