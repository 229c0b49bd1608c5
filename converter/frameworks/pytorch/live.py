"""A live PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from converter.errors import ConfigError
from converter.frameworks.convs import geometry, named_padding
from converter.layers.layer import CONVS
from converter.mapping.target import Module
from converter.proof.calling import Watcher, bind, joined, replaced
from converter.proof.live import LiveModel, Survey, kind_of
from converter.tensor import DTYPES, Array

_KINDS = {
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "linear": nn.Linear,
    "batch_norm": (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    "layer_norm": nn.LayerNorm,
    "instance_norm": (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "group_norm": nn.GroupNorm,
    "rms_norm": getattr(nn, "RMSNorm", ()),
    "prelu": nn.PReLU,
    "embedding": nn.Embedding,
    "lstm": (nn.LSTM, nn.LSTMCell),
    "gru": (nn.GRU, nn.GRUCell),
    "rnn": (nn.RNN, nn.RNNCell),
}


class PyTorchModel(LiveModel):
    layout = "pytorch"
    channels_last = False

    def _survey(self) -> Survey:
        survey, seen = Survey(), set()
        for path, module in self.model.named_modules(remove_duplicate=False):
            buffers = {
                k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set
            }
            for name, tensor in {**module._parameters, **buffers}.items():
                if tensor is None:
                    continue
                key = joined(path, name)
                if nn.parameter.is_lazy(tensor):
                    raise ConfigError(f"{self.label}: {key!r} has no shape yet; run the model once first")
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    survey.add_module(path, module, _describe)
                # A frozen batch norm keeps even its scale and bias in buffers.
                survey.add(key, tensor, tensor, optional=name in buffers and "running_var" not in buffers)
        return survey

    def _read(self, handle: Any) -> Any:
        if handle.is_meta:
            raise ConfigError(f"{self.label} is on the meta device; call to_empty(device=...) on it first")
        return handle.data

    def _like(self, array: Array, old: Any) -> Any:
        tensor = _from_numpy(array)
        return tensor.to(old.device) if old.is_contiguous() else torch.empty_like(old).copy_(tensor)

    def _write(self, handles: Sequence[Any], values: Sequence[Any]) -> None:
        for handle, value in zip(handles, values):
            handle.data = value
        for module in self.survey.objects.values():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def _forward(self, inputs: Mapping[str, Array], watch: Watcher | None) -> Any:
        sample = next((p for p in self.model.parameters() if p.is_floating_point()), torch.empty(0))
        tensors = {name: _from_numpy(np.array(array, order="C")) for name, array in inputs.items()}
        tensors = {
            name: tensor.to(sample.device, sample.dtype if tensor.is_floating_point() else None)
            for name, tensor in tensors.items()
        }
        args, kwargs = bind(self.model.forward, tensors)
        with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                # Copies, as a forward pass may update a buffer even in inference mode.
                copies = {name: None if b is None else b.clone() for name, b in module._buffers.items()}
                if copies and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(replaced(module, "_buffers", copies))
                module.training = False
            for path, module in self.survey.objects.items():
                if watch and not isinstance(module, torch.jit.ScriptModule):
                    _hook(module, path, watch, stack)
            return self.model(*args, **kwargs)

    def _identity(self, array: Any) -> object:
        # After an in-place operation, the same object is another value.
        return id(array), self._is_array(array) and not array.is_inference() and array._version

    def _is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_nested

    def _to_numpy(self, value: Any) -> Array | None:
        return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))


def _hook(module: Any, path: str, watch: Watcher, stack: ExitStack) -> None:
    open_calls = []

    def start(_module: Any, args: Any, kwargs: Any) -> None:
        open_calls.append(watch(path, (args, kwargs)))

    def finish(_module: Any, _args: Any, result: Any) -> None:
        open_calls.pop()(result)

    stack.enter_context(module.register_forward_pre_hook(start, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(finish))


def _from_numpy(array: Array) -> Any:
    dtype = DTYPES[array.dtype.name]
    if dtype.widened:
        return torch.from_numpy(array.view(dtype.storage)).view(getattr(torch, dtype.name))
    return torch.from_numpy(array)


def _describe(module: Any) -> Module:
    kind = kind_of(module, _KINDS)
    attributes: dict[str, Any] = {}
    if kind in CONVS:
        attributes = geometry(len(module.kernel_size), module.stride, module.dilation, module.groups)
        if module.padding_mode != "zeros":
            attributes |= named_padding(module.padding_mode, module.kernel_size)
        elif isinstance(module.padding, str):
            attributes |= named_padding(module.padding, module.kernel_size)
        else:
            attributes["pads"] = tuple(module.padding) * 2
        if kind == "conv_transpose":
            attributes["output_padding"] = tuple(module.output_padding)
    elif kind and kind.endswith("_norm"):
        attributes["epsilon"] = torch.finfo(module.weight.dtype).eps if module.eps is None else module.eps
        if kind == "group_norm":
            attributes["groups"] = module.num_groups
    elif kind == "gru":
        attributes["linear_before_reset"] = 1
    return Module(kind, attributes)
