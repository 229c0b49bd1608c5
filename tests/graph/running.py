"""One operator as a model, and a model's outputs before and after it became a float graph."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import converter
from converter.graph import build_graph
from converter.proof.runtime import Session
from tests.layers.graphs import assert_close, session

RUNTIME = "com.microsoft"
_random = np.random.default_rng(0)


class Fed:
    """An input of the model, where a bare array is a constant."""

    def __init__(self, array):
        self.array = np.asarray(array)


def noise(*shape):
    return _random.normal(0, 0.5, shape).astype("float32")


def fed(*shape):
    return Fed(noise(*shape))


def codes(*shape, dtype="uint8"):
    return _random.integers(0, 256, shape).astype(dtype)


def one_op(op_type, *inputs, outputs=1, domain=RUNTIME, opset=17, **attributes):
    """The model, and what to feed it. None is an absent input; `outputs` is a count, or their names."""
    names = ["" if item is None else f"in{at}" for at, item in enumerate(inputs)]
    given = {name: item for name, item in zip(names, inputs) if name}
    feed = {name: item.array for name, item in given.items() if isinstance(item, Fed)}
    results = [f"out{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in given.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(RUNTIME, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString(), feed


def graph_of(model):
    return build_graph(converter.load(model))


def before(model, feed):
    return session(model).run(None, feed)


def after(model, feed):
    graph = graph_of(model)
    return Session(graph, graph.main.ops, graph.outputs).run(
        {value: feed[value.name] for value in graph.inputs}
    )


def types_in(model):
    return [op.type for op in graph_of(model).ops]


def assert_rewritten(model, feed, expected=None, tolerance=1e-5):
    """The float graph is standard, and gives what onnxruntime does on the file, or else `expected`."""
    graph = graph_of(model)
    assert not graph.problems
    assert not [op for op in graph.ops if op.domain]
    expected = before(model, feed) if expected is None else expected
    for found, wanted in zip(after(model, feed), expected, strict=True):
        assert found.dtype == wanted.dtype
        assert_close(found.astype("float64"), wanted.astype("float64"), tolerance)
