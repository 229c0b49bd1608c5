"""Records the operations that PyTorch's dispatcher is given."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from converter.frameworks.pytorch.aliasing import AliasingRecorder, overlay, window
from converter.frameworks.pytorch.draws import take_silence
from converter.frameworks.pytorch.splitting import SPLITS
from converter.lockstep.recording import arrays_in, guard, matmul_axes, replaying
from converter.lockstep.tape import Axes, Kind, Node, Role, Tape, kinds_by_name
from converter.proof.calling import replaced
from converter.proof.live import LiveModel
from converter.tensor import Array

_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: "convolution mm bmm mv",
        Kind.LOOKUP: "embedding index index_select gather",
        Kind.ADD: "add",
        Kind.SUBTRACT: "sub",
        Kind.MULTIPLY: "mul",
        Kind.DIVIDE: "div",
        Kind.RESHAPE: "view _unsafe_view _reshape_alias squeeze unsqueeze clone _to_copy detach alias",
        Kind.TRANSPOSE: "t transpose permute",
        Kind.BROADCAST: "expand",
        Kind.MOVE: "slice select split split_with_sizes unsafe_split unbind cat stack flip roll repeat",
    }
)
_KERNEL_WORDS = re.compile(r"^(native|mkldnn|cudnn|miopen|fused|safe|unsafe)_|_(with_indices|kernel)$")
# By how the dispatcher's name begins.
_PUBLIC_NAMES = {
    "rnn_layer": "LSTM",
    "rnn": "a recurrent layer",
    "convolution": "conv",
    "scaled_dot_product": "scaled_dot_product_attention",
    "constant_pad": "pad",
    "reflection_pad": "pad (reflect)",
    "replication_pad": "pad (replicate)",
    "upsample_nearest": "interpolate (nearest)",
    "upsample_bilinear": "interpolate (bilinear)",
    "upsample_bicubic": "interpolate (bicubic)",
    "upsample_linear": "interpolate (linear)",
    "split_with_sizes": "split",
    "linalg_vector_norm": "norm",
    **dict.fromkeys(["mm", "bmm", "mv"], "matmul"),
}
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# These take only a shape and a type from their argument.
_SHAPE_READERS = {f"{name}_like" for name in ("zeros", "ones", "empty", "full", "rand", "randn")} | {
    f"new_{name}" for name in ("zeros", "ones", "empty", "full", "empty_strided")
}


class Tracer:
    def __init__(self, live: LiveModel) -> None:
        self._live = live

    def trace(self, inputs: Mapping[str, Array]) -> Tape:
        live = self._live
        known = live.survey.parameters.items()
        with _in_float32(live.model):
            return record(live, inputs, {key: each.handle for key, each in known if each.slot.dtype.is_float})


def record(live: LiveModel, inputs: Mapping[str, Array], parameters: Mapping[str, Any]) -> Tape:
    """The layers' products are not worth computing, unless the model's code looks at what comes of them."""
    with suppress(Exception, _ValuesMatter), live.inference():
        return _record(live, inputs, parameters, is_hollow=True)
    with live.inference():
        return _record(live, inputs, parameters, is_hollow=False)


def _public_name(name: str) -> str:
    plain = _KERNEL_WORDS.sub("", name.strip("_"))
    return next((public for start, public in _PUBLIC_NAMES.items() if plain.startswith(start)), plain)


class _ValuesMatter(BaseException):
    """Passes through the model's own handlers."""


def _record(
    live: LiveModel, inputs: Mapping[str, Array], parameters: Mapping[str, Any], is_hollow: bool
) -> Tape:
    device = next((tensor.device for tensor in parameters.values()), None)

    def native(array: Array) -> Any:
        return torch.from_numpy(np.require(array, requirements=["C", "A", "W"])).to(device)

    tape = Tape(native, lambda tensor: _widened(tensor).numpy(force=True), _public_name)
    recorder = AliasingRecorder(tape, _widened)
    tensors = live.to_tensors(inputs)
    recorder.start(parameters, tensors.values())
    mode = _Recording(recorder, is_hollow)
    with ExitStack() as stack:
        # The fused transformer layers would hide their operations.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(replaced(torch.Tensor, "tolist", mode.guarding(torch.Tensor.tolist)))
        with mode:
            results = live.results(live.call(tensors))
    return recorder.finish(results)


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """What a half-precision model derives from its constants would be too rough to recognise."""
    with ExitStack() as stack:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor.element_size() < 4:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()
        yield


def _widened(tensor: Any) -> Any:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


class _Recording(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: AliasingRecorder, is_hollow: bool) -> None:
        super().__init__()
        self._recorder = recorder
        self._is_hollow = is_hollow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saying yes would import the compiler, which takes a second."""
        return False

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        name, written, is_composite = _describe(function)
        if is_composite:
            with self:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        if name in SPLITS and not written:
            with self:
                if (result := SPLITS[name](*args, **kwargs)) is not None:
                    return result
        tensors = arrays_in((args, kwargs), _is_tensor)
        changed = [
            t
            for at, key in written
            for t in arrays_in(args[at] if at < len(args) else kwargs.get(key), _is_tensor)
        ]
        for tensor in filter(take_silence, tensors):
            recorder.mute(tensor)
        is_recorded = name not in _SHAPE_READERS and any(map(recorder.knows, tensors))
        inputs = [recorder.var_of(tensor) for tensor in tensors] if is_recorded else []
        for tensor in changed:
            recorder.will_write(tensor)
        if is_recorded:
            self._guard(function, name, tensors)
        kind = _kind(name, inputs, kwargs)
        is_skipped = (
            self._is_hollow and kind is Kind.PRODUCT and any(var.role is Role.WEIGHT for var in inputs)
        )
        result = (
            _blank_product(function, name, args) if is_skipped and not changed else function(*args, **kwargs)
        )
        if is_recorded and (results := arrays_in(result, _is_tensor)):
            run = _replaying(function, name, args, kwargs, [any(t is c for c in changed) for t in tensors])
            recorder.record(
                Node(name, kind, run, inputs, _axes(name, args) if kind is Kind.PRODUCT else ()), results
            )
            for tensor in changed if torch.Tag.inplace_view not in function.tags else ():
                recorder.wrote(tensor)
        return result

    def guarding(self, read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def guarded(tensor: Any) -> Any:
            with torch.utils._python_dispatch._disable_current_modes():
                self._note_read(tensor)
            return read(tensor)

        return guarded

    def _guard(self, function: Any, name: str, tensors: Sequence[Any]) -> None:
        if (
            torch.Tag.data_dependent_output in function.tags
            or torch.Tag.dynamic_output_shape in function.tags
        ):
            for tensor in tensors:
                if name != "index" or tensor.dtype == torch.bool:
                    self._note_read(tensor)

    def _note_read(self, tensor: Any) -> None:
        if self._recorder.knows(tensor):
            tape, var = self._recorder.tape, self._recorder.var_of(tensor)
            if self._is_hollow and var.depth:
                raise _ValuesMatter
            tape.add(guard(var, tape.numpy(tensor)), ())


def _blank_product(function: Any, name: str, args: Sequence[Any]) -> Any:
    left, right, *settings = args
    if name == "convolution":
        return left.new_zeros(len(left), *function(left[:0], right, *settings).shape[1:])
    return left.new_zeros(*left.shape[:-1], *right.shape[1:][-1:])


@cache
def _describe(function: Any) -> tuple[str, list[tuple[int, str]], bool]:
    """Its name, as that of its twin if it works in place; the arguments that it writes to; and whether
    it is made of other operations.
    """
    arguments = enumerate(function._schema.arguments)
    written = [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]
    name: str = function.overloadpacket.__name__
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE)
    return name.removesuffix("_") if written else name, written, is_composite


def _kind(name: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    is_among_weights = name == "mv" and all(var.role is not Role.ACTIVATION for var in inputs)
    if is_among_weights or kwargs.get("alpha", 1) != 1 or kwargs.get("rounding_mode"):
        return Kind.OTHER
    return _KINDS.get(name, Kind.OTHER)


def _axes(name: str, args: Sequence[Any]) -> Sequence[Axes]:
    if name != "convolution":
        return matmul_axes(args[0].ndim, args[1].ndim)
    is_transposed = args[6]
    return Axes((1,)), Axes((0 if is_transposed else 1, *range(2, args[1].ndim)))


def _replaying(
    function: Any, name: str, args: Any, kwargs: Any, writes: Sequence[bool]
) -> Callable[..., Any]:
    if name in ("view", "_unsafe_view", "_reshape_alias") and not isinstance(args[1], torch.dtype):
        shape = args[1]
        return lambda tensor: [tensor.reshape(shape)]  # Its strides may be others now.
    if name in ("t", "transpose", "permute", "squeeze", "unsqueeze") and any(writes):
        function, writes = getattr(torch.ops.aten, name), ()
    if name == "as_strided":
        return _strided(args[0], torch.as_strided(*args, **kwargs))
    narrow = (torch.float16, torch.bfloat16, torch.float64)
    kwargs = {
        key: torch.float32 if isinstance(v, torch.dtype) and v in narrow else v for key, v in kwargs.items()
    }
    run = replaying(function, args, kwargs, _is_tensor)
    if not any(writes):
        return run
    return lambda *tensors: run(*(t.contiguous().clone() if w else t for t, w in zip(tensors, writes)))


def _strided(source: Any, view: Any) -> Callable[..., Any]:
    own, wanted = window(source), window(view)
    return lambda tensor: [overlay([own], wanted, [tensor])]
