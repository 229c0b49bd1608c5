"""A live PyTorch model."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from converter.errors import ConfigError, ConversionError
from converter.frameworks.convs import geometry, named_padding
from converter.frameworks.pytorch import conventions
from converter.frameworks.pytorch.draws import standing_in
from converter.frameworks.pytorch.layout import PyTorch
from converter.frameworks.pytorch.precision import full_precision
from converter.layers.layer import CONVS
from converter.mapping.target import Module
from converter.proof.calling import Watcher, joined
from converter.proof.live import LiveModel
from converter.proof.members import member
from converter.proof.survey import Survey, kind_of
from converter.reader import Model
from converter.tensor import DTYPES, Array
from converter.text import listed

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
    layout = PyTorch()
    has_parts = True
    # The names of those of the file that it faces.
    _inputs: Sequence[str] = ()
    _outputs: Sequence[str] = ()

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

    def _write(self, handles: Sequence[Any], values: Iterable[Any]) -> None:
        for handle, value in zip(handles, values):
            handle.data = value
        for module in self.survey.objects.values():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def file_keys(self, path: str | None) -> dict[str, str]:
        keys = {id(parameter.handle): key for key, parameter in self.survey.parameters.items()}
        state = self.model.state_dict(keep_vars=True)
        if strange := [name for name, value in state.items() if id(value) not in keys]:
            raise ConversionError(
                f"the state_dict of {self.label} has {listed(strange)}, which is no parameter or buffer; "
                "fill the model with converter.load_into, and save it yourself"
            )
        return {name: keys[id(value)] for name, value in state.items()}

    def facing(self, onnx: Model) -> PyTorchModel:
        view = self._view()
        view._inputs, view._outputs = [v.name for v in onnx.inputs], [v.name for v in onnx.outputs]
        view.is_whole = not conventions.skips_encoder(self._own_signature(), view._inputs)
        return view

    def _children(self, module: Any) -> Mapping[str, Any]:
        return dict(module.named_children())

    def _size(self, path: str) -> int | None:
        """Tied parameters count for each member that has them."""
        module = member(self.model, path)
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        return 0 if is_container else sum(each.numel() for each in module.parameters())

    def _own_signature(self) -> inspect.Signature:
        function = member(self.model, self.part)
        try:
            return inspect.signature(function if inspect.ismethod(function) else function.forward)
        except ValueError:  # A traced module has none.
            return inspect.signature(lambda *inputs: None)

    def signature(self) -> inspect.Signature:
        return conventions.as_exported(self._own_signature(), self._inputs)

    def call(self, tensors: Mapping[str, Any]) -> Any:
        return conventions.call(member(self.model, self.part), self._own_signature(), tensors, self._outputs)

    def results(self, result: Any) -> dict[str, Any]:
        return super().results(result) | conventions.hidden_results(result, self._is_noisy)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_nested

    def to_numpy(self, value: Any) -> Array | None:
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return np.array((value.float() if is_narrow else value).numpy(force=True))

    def _to_tensor(self, array: Array) -> Any:
        sample = next((p for p in self.model.parameters() if p.is_floating_point()), torch.empty(0))
        tensor = torch.from_numpy(array)
        return tensor.to(sample.device, sample.dtype if tensor.is_floating_point() else None)

    def _enter_inference(self, stack: ExitStack) -> None:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(full_precision())
        for buffer in self.model.buffers():
            # A forward pass may update a buffer even in inference mode.
            stack.callback(setattr, buffer, "data", buffer.data)
            buffer.data = buffer.data.clone()
        for module in self.model.modules():
            stack.callback(setattr, module, "training", module.training)
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(_attributes_kept(module))
            module.training = False

    def _enter_noise(self, stack: ExitStack) -> None:
        stack.enter_context(standing_in(self.model.modules(), self._is_noisy, self._note_silence))

    @contextmanager
    def _watching(self, watch: Watcher) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in self.survey.objects.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    _hook(module, path, watch, stack)
            yield


@contextmanager
def _attributes_kept(module: Any) -> Iterator[None]:
    """A module may cache what it derives from its parameters, which would outlive their values."""
    attributes = vars(module)
    kinds = (dict, OrderedDict)  # Its hooks go too, with the flag which says that it has added them.
    tables = [(table, dict(table)) for table in (attributes, *attributes.values()) if type(table) in kinds]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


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
