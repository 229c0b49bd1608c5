"""Records MLX's functions and array methods by standing in for them during one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from converter.lockstep.recording import (
    Recorder,
    arrays_in,
    einsum_axes,
    guard,
    matmul_axes,
    replaying,
    with_arrays,
)
from converter.lockstep.tape import Axes, Kind, Node, Tape, kinds_by_name
from converter.proof.calling import replaced
from converter.proof.live import LiveModel
from converter.tensor import Array

_CONVS = "conv1d conv2d conv3d conv_general conv_transpose1d conv_transpose2d conv_transpose3d"
_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: f"matmul einsum {_CONVS}",
        Kind.LOOKUP: "getitem take",
        Kind.ADD: "add radd",
        Kind.SUBTRACT: "sub subtract",
        Kind.MULTIPLY: "mul rmul multiply",
        Kind.DIVIDE: "truediv divide",
        Kind.RESHAPE: "reshape flatten unflatten squeeze expand_dims astype contiguous stop_gradient init",
        Kind.TRANSPOSE: "T mT transpose swapaxes moveaxis permute_dims",
        Kind.BROADCAST: "broadcast_to",
        Kind.MOVE: "split concatenate concat stack pad tile repeat roll",
    }
)
_FUNCTION, _METHOD = type(mx.add), type(vars(mx.array)["reshape"])
_ARRAY, _VIEW, _ASTYPE = mx.array, mx.array.view, mx.array.astype
_UNRECORDED = {
    "eval",
    "async_eval",
    "zeros_like",
    "ones_like",
    "compile",
    "len",
    "repr",
    "format",
    "getstate",
    "setstate",
}
_READERS = {"item", "tolist", "bool", "int", "float", "index", "array"}
_IN_PLACE = {
    f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "and", "or")
}


class Tracer:
    def __init__(self, live: LiveModel) -> None:
        self._live = live

    def trace(self, inputs: Mapping[str, Array]) -> Tape:
        live, tape = (
            self._live,
            Tape(lambda array: mx.array(np.require(array, requirements=["C", "A", "W"])), np.asarray),
        )
        recorder = _BufferRecorder(tape, lambda array: mx.issubdtype(array.dtype, mx.floating), _widened)
        tensors, known = live.to_tensors(inputs), live.survey.parameters
        arrays = {key: array for key, array in tree_flatten(live.model.parameters()) if key in known}
        recorder.start(
            {key: array for key, array in arrays.items() if known[key].slot.dtype.is_float}, tensors.values()
        )
        with live.inference(), ExitStack() as stack:
            mx.disable_compile()
            if "MLX_DISABLE_COMPILE" not in os.environ:
                stack.callback(mx.enable_compile)
            _Listener(recorder).stand_in(live.model, stack)
            results = live.results(live.call(tensors))
        return recorder.finish(results)


class _BufferRecorder(Recorder):
    """Knows an array by its memory: a compiled function wraps its arguments and results in new objects."""

    def identity(self, array: Any) -> Hashable:
        data = np.asarray(memoryview(_VIEW(array, mx.uint16) if array.dtype == mx.bfloat16 else array))
        return (data.ctypes.data, data.shape, data.strides, str(array.dtype)) if data.size else id(array)

    def held(self, array: Any) -> Any:
        """Another object keeps the memory, since an assignment makes this one stand for a new array."""
        return _ASTYPE(array, array.dtype) if array.size else array


def _is_array(value: Any) -> bool:
    return isinstance(value, _ARRAY)


def _widened(array: Any) -> Any:
    """Also a new object, which a later assignment to elements of the old one leaves alone."""
    return _ASTYPE(array, mx.float32 if mx.issubdtype(array.dtype, mx.floating) else array.dtype)


def _split_norm(norm: Callable[..., Any], count: int) -> Callable[..., Any]:
    def split(x: Any, weight: Any = None, *rest: Any, **named: Any) -> Any:
        bias = (rest[0] if rest else named.pop("bias", None)) if count == 2 else None
        y = norm(x, *[None] * count, *rest[count - 1 :], **named)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    return split


def _addmm(c: Any, a: Any, b: Any, alpha: float = 1, beta: float = 1, **_: Any) -> Any:
    return (a @ b if alpha == 1 else a @ b * alpha) + (c if beta == 1 else c * beta)


class _Constructor:
    """Stands in for the array class, whose `__init__` cannot be replaced."""

    def __init__(self, construct: Callable[..., Any]) -> None:
        self._construct = construct

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._construct(*args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return _is_array(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(_ARRAY, name)


class _Listener:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._is_inside = False

    def stand_in(self, model: Any, stack: ExitStack) -> None:
        stand_ins: dict[int, Any] = {}
        for owner in (mx, mx.fast, mx.fft, mx.linalg):
            for name, function in vars(owner).items():
                if type(function) is _FUNCTION and name not in _UNRECORDED:
                    stand_ins[id(function)] = self._recorded(name, function)
        for name, count in (("layer_norm", 2), ("rms_norm", 1)):
            norm = id(getattr(mx.fast, name))
            stand_ins[norm] = _split_norm(stand_ins[norm], count)
        stand_ins[id(mx.addmm)] = _addmm
        # A model may also hold such a function itself, or have imported it by name.
        modules = model.modules()
        files = {sys.modules.get(cls.__module__) for module in modules for cls in type(module).__mro__[:-2]}
        for owner in (mx, mx.fast, mx.fft, mx.linalg, *filter(None, files), *modules):
            for name, held in list(vars(owner).items()):
                if id(held) in stand_ins:
                    stack.enter_context(replaced(owner, name, stand_ins[id(held)]))
        for name, member in list(vars(mx.array).items()):
            if (stand_in := self._member(name.strip("_"), member)) is not None:
                stack.callback(setattr, mx.array, name, member)
                setattr(mx.array, name, stand_in)
        stack.enter_context(replaced(mx, "array", _Constructor(self._recorded("init", _ARRAY))))

    def _member(self, name: str, member: Any) -> Any:
        if name in ("T", "mT"):
            return property(self._recorded(name, member.fget))
        if name == "iter":
            return _rows
        if name in _IN_PLACE:
            return self._changing(self._recorded(name[1:], getattr(mx.array, f"__{name[1:]}__")), member)
        if name == "setitem":
            return self._changing(self._recorded(name, _assigned(member)), member)
        if (
            type(member) is not _METHOD
            or name in _UNRECORDED
            or name.startswith(("init", "dlpack", "array_"))
        ):
            return None
        return self._read(member) if name in _READERS else self._recorded(name, member)

    def _recorded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            arrays = arrays_in((args, kwargs), _is_array)
            if self._is_inside or not any(map(self._recorder.knows, arrays)):
                return function(*args, **kwargs)
            self._is_inside = True
            try:
                inputs = [self._recorder.var_of(array) for array in arrays]
                result = function(*args, **kwargs)
                if results := arrays_in(result, _is_array):
                    narrow = (mx.float16, mx.bfloat16)
                    wide = with_arrays(
                        (args, kwargs), lambda v: isinstance(v, mx.Dtype) and v in narrow, lambda: mx.float32
                    )
                    axes = _axes(name, args, arrays)
                    kind = _KINDS.get(name, Kind.OTHER)
                    is_unlike = (kind is Kind.PRODUCT and not axes) or (
                        kind is Kind.RESHAPE and len(arrays) > 1
                    )
                    kind = Kind.OTHER if is_unlike else kind
                    self._recorder.record(
                        Node(name, kind, replaying(function, wide[0], wide[1], _is_array), inputs, axes),
                        results,
                    )
                return result
            finally:
                self._is_inside = False

        return recorded

    def _changing(self, recorded: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
        def changing(array: Any, *args: Any) -> Any:
            made = None if self._is_inside else recorded(array, *args)
            result = change(array, *args)
            if made is not None and self._recorder.knows(made):
                self._recorder.bind(array, self._recorder.var_of(made))
            return result

        return changing

    def _read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def reading(array: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_inside and self._recorder.knows(array):
                self._is_inside = True
                try:
                    self._recorder.tape.add(
                        guard(self._recorder.var_of(array), np.asarray(_widened(array))), ()
                    )
                finally:
                    self._is_inside = False
            return read(array, *args, **kwargs)

        return reading


def _rows(array: Any) -> Iterator[Any]:
    return (array[at] for at in range(len(array)))


def _assigned(assign: Callable[..., Any]) -> Callable[..., Any]:
    def assigned(array: Any, index: Any, value: Any) -> Any:
        assign(copy := _ARRAY(array), index, value)
        return copy

    return assigned


def _axes(name: str, args: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Axes]:
    ranks = [array.ndim for array in arrays]
    if name == "einsum":
        return einsum_axes(args[0], ranks)
    if name == "matmul":
        return matmul_axes(ranks[0], ranks[1])
    if name in _CONVS.split():
        return Axes((ranks[0] - 1,)), Axes((ranks[1] - 1, *range(1, ranks[1] - 1)))
    return ()
