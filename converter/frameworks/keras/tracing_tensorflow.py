"""Records the operations that TensorFlow runs eagerly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks, op_def_registry

from converter.lockstep.recording import Recorder, arrays_in, einsum_axes, matmul_axes, replaying
from converter.lockstep.tape import Axes, Kind, Node, Tape, kinds_by_name
from converter.tensor import Array

_PRODUCTS = "MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv2D Conv3D DepthwiseConv2dNative"
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_KINDS = kinds_by_name(
    {
        Kind.PRODUCT: " ".join([_PRODUCTS, *_TRANSPOSED]),
        Kind.LOOKUP: "GatherV2",
        Kind.ADD: "AddV2 Add BiasAdd",
        Kind.SUBTRACT: "Sub",
        Kind.MULTIPLY: "Mul",
        Kind.DIVIDE: "RealDiv",
        Kind.RESHAPE: "Reshape Squeeze ExpandDims Identity Cast StopGradient _EagerConst",
        Kind.TRANSPOSE: "Transpose",
        Kind.BROADCAST: "BroadcastTo",
        Kind.MOVE: "StridedSlice Slice Split SplitV Unpack Pack ConcatV2 ReverseV2 Pad Tile",
    }
)
_SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def record_eagerly(live: Any, inputs: Mapping[str, Array], variables: Mapping[str, Any]) -> Tape:
    tape = Tape(tf.convert_to_tensor, lambda tensor: np.asarray(_widened(tensor)))
    recorder = Recorder(tape, lambda tensor: tensor.dtype.is_floating, _widened)
    state = {key: tf.convert_to_tensor(variable) for key, variable in variables.items()}
    tensors = live.to_tensors(inputs)
    recorder.start(state, tensors.values())

    def note(
        name: str, given: Sequence[Any], attributes: Sequence[Any], results: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        name = tf.compat.as_str(name)
        if name in _SHAPE_READERS or not any(map(recorder.knows, arrays_in(given, tf.is_tensor))):
            return
        op_callbacks.remove_op_callback(note)
        try:
            stated = dict(zip(attributes[::2], attributes[1::2]))
            function, arguments = _call(name, given, stated)
            operands = [recorder.var_of(tensor) for tensor in arrays_in(arguments, tf.is_tensor)]
            run = replaying(function, (), arguments, tf.is_tensor)
            ranks = [len(var.shape) for var in operands]
            recorder.record(
                Node(name, _KINDS.get(name, Kind.OTHER), run, operands, _axes(name, ranks, stated)), results
            )
        finally:
            op_callbacks.add_op_callback(note)

    with ExitStack() as stack:
        # Keras compiles some convolutions, which would hide them.
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        op_callbacks.add_op_callback(note)
        stack.callback(op_callbacks.remove_op_callback, note)
        results = live.results(live.call(tensors, state))
    return recorder.finish(results)


def _widened(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor


def _call(
    name: str, given: Sequence[Any], stated: Mapping[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The public function and its arguments. It works out for itself the attributes that its inputs tell."""
    if name == "_EagerConst":
        return tf.identity, {"input": given[0]}
    definition, rest = op_def_registry.get(name), list(given)
    arguments, implied = dict[str, Any](), set[str]()
    function = getattr(tf.raw_ops, name)
    # The function has names of its own for some inputs.
    for each, parameter in zip(definition.input_arg, inspect.signature(function).parameters):
        count = stated[each.number_attr] if each.number_attr else len(stated.get(each.type_list_attr, "1"))
        taken, rest = rest[:count], rest[count:]
        arguments[parameter] = taken if each.number_attr or each.type_list_attr else taken[0]
        implied |= {each.type_attr, each.number_attr, each.type_list_attr}
    if name in _TRANSPOSED:
        arguments["input_sizes"] = np.asarray(arguments["input_sizes"]).tolist()
    if name == "ConcatV2" or name.startswith("Split"):
        arguments["axis"] = int(arguments["axis"])
    arguments |= {key: value for key, value in stated.items() if key not in implied and value is not None}
    if name == "Squeeze":
        arguments["axis"] = arguments.pop("squeeze_dims", None)
    if name == "Cast" and tf.as_dtype(arguments["DstT"]).is_floating:
        arguments["DstT"] = tf.float32
    return function, arguments


def _axes(name: str, ranks: Sequence[int], stated: Mapping[str, Any]) -> Sequence[Axes]:
    if _KINDS.get(name) is not Kind.PRODUCT:
        return ()
    if name == "Einsum":
        return einsum_axes(tf.compat.as_str(stated["equation"]), ranks)
    if "MatMul" in name:
        pairs = (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))
        return matmul_axes(ranks[0], ranks[1], [any(map(stated.get, names)) for names in pairs])
    window = range(ranks[0] - 2)
    data = Axes((1 if tf.compat.as_str(stated.get("data_format") or "").startswith("NC") else ranks[0] - 1,))
    if name in _TRANSPOSED:
        return Axes((ranks[0] - 1, *window)), data
    return data, Axes(tuple(window) if name.startswith("Depthwise") else (ranks[0] - 2, *window))
