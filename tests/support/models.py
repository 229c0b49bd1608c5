"""Builds ONNX models with the onnx package, and reads them with it for the truth."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
SHARED_MODELS = sorted((ROOT.parent / "shared" / "models").rglob("*.onnx"))

NUMERIC_TYPES = {
    dtype.name: dtype
    for code in TensorProto.DataType.values()
    if code not in (TensorProto.UNDEFINED, TensorProto.STRING)
    for dtype in [helper.tensor_dtype_to_np_dtype(code)]
}


def bits_of(dtype):
    if dtype.name.startswith(("int", "uint")):
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits if "float" in dtype.name else 8 * dtype.itemsize


def random_array(rng, dtype, shape):
    """Any bit pattern, NaN included."""
    dtype = np.dtype(NUMERIC_TYPES.get(dtype, dtype))
    top = 2 if dtype.kind == "b" else 1 << min(bits_of(dtype), 8)
    return rng.integers(0, top, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def typed_tensor(array, name):
    """A TensorProto with its values in the typed field, not in raw_data."""
    tensor = numpy_helper.from_array(array, name)
    field = helper.tensor_dtype_to_field(tensor.data_type)
    flat = array.ravel()
    if field in ("float_data", "double_data"):
        values = flat.view(np.float32 if field == "float_data" else np.float64)
    elif bits_of(array.dtype) in (2, 4):
        values = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        values = flat.view(f"u{flat.itemsize}") if "float" in array.dtype.name or flat.dtype == bool else flat
    tensor.ClearField("raw_data")
    getattr(tensor, field).extend(values.tolist())
    return tensor


def external_tensor(array, name, location, **entries):
    tensor = numpy_helper.from_array(array, name)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def graph_of(tensors=(), nodes=(), **more):
    """`tensors` is arrays by name, or TensorProtos."""
    if isinstance(tensors, dict):
        tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in tensors.items()]
    return helper.make_graph(nodes, "graph", [], [], tensors, **more)


def model_of(tensors=(), nodes=(), functions=(), **more):
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", 21), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = graph_of(tensors, nodes, **more)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def model_bytes(*arguments, **more):
    return model_of(*arguments, **more).SerializeToString()


def save_model(path, *arguments, **more):
    Path(path).write_bytes(model_bytes(*arguments, **more))
    return path


def function_of(name, nodes, domain="local", **more):
    return helper.make_function(
        domain, name, [], nodes[-1].output, nodes, [helper.make_opsetid("", 21)], **more
    )


def branch(name, then_graph, else_graph):
    return helper.make_node(
        "If", ["flag"], [f"{name}_out"], name, then_branch=then_graph, else_branch=else_graph
    )


def sparse_tensor(name, values, indices, shape):
    values, indices = (
        numpy_helper.from_array(values, name),
        numpy_helper.from_array(np.asarray(indices, np.int64)),
    )
    return helper.make_sparse_tensor(values, indices, shape)


def stored_arrays(graph, top=True):
    """(name, array, is a Constant, is top-level) for the initializers and Constants at every depth."""
    for tensor in graph.initializer:
        yield tensor.name, numpy_helper.to_array(tensor), False, top
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant":
                value = attribute.t if attribute.HasField("t") else helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    array = numpy_helper.to_array(value)
                else:
                    array = np.array(value, np.float32 if "float" in attribute.name else np.int64)
                yield node.output[0], array, True, top
            elif attribute.HasField("g"):
                yield from stored_arrays(attribute.g, top=False)


def fingerprint(array):
    array = np.asarray(array)
    return array.dtype.name, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()


def assert_identical(actual, expected):
    """The same type, shape and bits; for dicts, under the same names."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
    pairs = (
        {name: (actual[name], expected[name]) for name in expected} if isinstance(expected, dict) else None
    )
    for name, (found, wanted) in (pairs if pairs is not None else {"": (actual, expected)}).items():
        same = fingerprint(found) == fingerprint(wanted)
        assert same, f"{name}: {np.asarray(found)!r} is not {np.asarray(wanted)!r}"
