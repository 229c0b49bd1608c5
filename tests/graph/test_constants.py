"""Folded constants equal what onnxruntime computes, and a config can repeat their steps."""

import numpy as np
import pytest

import converter
from converter.graph.constants import folded
from converter.tensor import steps
from tests.graph.running import Fed, before, graph_of, noise, one_op
from tests.layers.graphs import Graph, arrays, assert_close, plan

X, POSITIVE = noise(3, 1, 4), abs(noise(3, 1, 4)) + 0.1
CASES = [
    *(
        (name, [X], {})
        for name in ("Neg", "Exp", "Abs", "Sigmoid", "Tanh", "Relu", "Sign", "Flatten", "Squeeze")
    ),
    *((name, [POSITIVE], {}) for name in ("Log", "Sqrt", "Reciprocal")),
    *((name, [POSITIVE, noise(2, 1)], {}) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")),
    *((name, [noise(4), POSITIVE], {}) for name in ("Sub", "Div")),
    *((f"Reduce{name}", [X], {"axes": [0, -1], "keepdims": 0}) for name in ("L1", "L2", "Mean", "SumSquare")),
    ("ReduceSum", [X], {}),
    ("Clip", [X, None, np.float32(0.1)], {}),
    ("Transpose", [X], {}),
    ("Reshape", [X, np.int64([0, -1, 2])], {}),
    ("Unsqueeze", [X, np.int64([-1, 0])], {}),
    ("Slice", [X, *np.int64([[-1], [-9], [2], [-2]])], {}),
    ("Split", [X, np.int64([1, 3])], {"axis": 2, "outputs": 2}),
    ("Gather", [X, np.int64([[3, -4], [1, 1]])], {"axis": -1}),
    ("Gather", [X, np.int64(-1)], {}),
    ("Expand", [X, np.int64([2, 1, 5, 1])], {}),
    ("Tile", [X, np.int64([2, 3, 2])], {}),
    ("Concat", [X, POSITIVE], {"axis": 1}),
    ("Cast", [X], {"to": 10}),
    ("BatchNormalization", [X.reshape(1, 3, 4), *noise(4, 3)], {"training_mode": 1, "outputs": 3}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES)
def test_against_onnxruntime(op_type, inputs, attributes):
    model, feed = one_op(op_type, Fed(inputs[0]), *inputs[1:], domain="", **attributes)
    (op,) = graph_of(model).ops
    entries = folded(op, [None if array is None else steps.from_array(np.asarray(array)) for array in inputs])
    stored = one_op("Neg", X, domain="")[0]
    for entry, expected in zip(entries, before(model, feed), strict=True):
        assert entry.tensor.dtype == expected.dtype.name
        assert_close(entry.tensor.numpy(), expected)
        again = plan(stored, None, config={"tensors": {"it": steps.as_data(entry)}}).tensors["it"]
        np.testing.assert_array_equal(again.numpy(), entry.tensor.numpy())


def test_what_is_not_understood():
    (op,) = graph_of(one_op("Erf", Fed(X), domain="")[0]).ops
    assert folded(op, [steps.from_array(X)]) is None


def test_nothing_grows_and_no_lookup_vanishes():
    graph = Graph(2, 4)
    rows = graph.node("Gather", graph.weight("table", 5, 4), [0, 1])
    wide = graph.node("Expand", graph.weight("row", 4), [2, 4])
    graph.node("Sum", "x", rows, wide, graph.node("Mul", graph.weight("a", 2, 1), graph.weight("b", 4)))
    assert [op.type for op in graph_of(graph.bytes()).ops] == ["Gather", "Expand", "Mul", "Sum"]


def test_weight_norm():
    graph = Graph(1, 2, 5)
    direction, gain = graph.weight("conv.weight_v", 3, 2, 2), graph.weight("conv.weight_g", 3, 1, 1)
    unit = graph.node("Div", direction, graph.node("ReduceL2", direction, axes=[1, 2]))
    graph.node("Conv", "x", graph.node("Mul", unit, gain), graph.weight("conv.bias", 3))
    v = graph.arrays[direction]
    weight = v / np.linalg.norm(v, axis=(1, 2), keepdims=True) * graph.arrays[gain]
    assert_close(arrays(graph.plan("flax"))["conv.kernel"], weight.transpose(2, 1, 0))
    assert_close(arrays(graph.plan(config={"layers": {"conv#0": "plain"}}))["plain.weight"], weight)
    as_stored = arrays(graph.plan())
    assert as_stored.keys() == converter.load(graph.bytes()).weights.keys()
    np.testing.assert_array_equal(as_stored[direction], v)
