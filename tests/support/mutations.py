"""Graphs for the fuzzer to start from, and changes that leave them valid protobuf."""

from functools import cache

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from tests.graph import test_malformed as damaged_graphs
from tests.layers import test_malformed as damaged_layers
from tests.layers.graphs import Graph
from tests.layers.test_norm_forms import FORMS
from tests.support import seeds

_SAMPLES = {
    "INT": [0, 1, 2, 3, -1, -2, 99, 1 << 40],
    "FLOAT": [0.0, 0.5, -1.0, 1e30, float("nan")],
    "STRING": ["", "SAME_UPPER", "reflect", "linear", "nearest", "bidirectional", "Tanh", "ij,jk->ik", "'\n"],
}
_NAMES = [
    "class",
    "self",
    "0",
    "a.0.weight",
    "a.0",
    "a",
    "x",
    "/b/c",
    "é",
    "forward",
    '"""',
    "a\nb",
    "__init__",
]
_DIMS = [0, 1, 2, 4, "n", "m", None]


def graphs():
    yield from damaged_graphs.MODELS
    yield seeds.model_of_many_parts().SerializeToString()
    yield from (graph.bytes() for graph in (damaged_layers.everything(), _network(), _open_lengths()))
    for build, *_ in FORMS.values():
        build(graph := Graph(2, 4, 5, 6))
        yield graph.bytes()


def _network():
    g = Graph(1, 2, 4, 4)
    y = g.node("Relu", g.batch_norm(g.conv("x", "stem", 2, 2, 3, 3, pads=[1] * 4), "norm", 2))
    for block in range(3):
        y = g.node("Add", y, g.node("Sigmoid", g.conv(y, f"blocks.{block}", 2, 2, 1, 1)))
    y = g.node("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    g.node("Softmax", g.gemm(g.node("Flatten", y), "head", 3, 8))
    return g


def _open_lengths():
    g = Graph(1, 3, 4)
    shape = g.node("Shape", "x")
    length = g.node("Gather", shape, [1])
    y = g.node("Add", "x", g.node("Slice", g.weight("positions", 1, 8, 4), [0], length, [1]))
    target = g.node("Concat", g.node("Slice", shape, [0], [2]), [2, 2], axis=0)
    heads = g.node(
        "Transpose", g.node("Reshape", g.node("MatMul", y, g.weight("q", 4, 4)), target), perm=[0, 2, 1, 3]
    )
    g.node("ReduceMean", g.node("Expand", heads, g.node("Shape", heads)))
    return g


def mutated(data, choose):
    """None if the bytes hold no graph to change."""
    try:
        model = onnx.ModelProto.FromString(data)
        for _ in range(choose.randint(1, 3)):
            choose.choice(_CHANGES)(model.graph, choose)
    except (DecodeError, IndexError, TypeError, ValueError):
        return None
    return model.SerializeToString()


@cache
def _schemas():
    return [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]


def _values(graph, before):
    made = [name for node in graph.node[:before] for name in node.output]
    return [*made, *made[-2:] * 3, *(value.name for value in (*graph.input, *graph.initializer))]


def _state_attribute(node, schema, choose):
    name, attribute = choose.choice(sorted(schema.attributes.items()))
    samples = _SAMPLES.get(attribute.type.name.removesuffix("S"), [0])
    is_list = attribute.type.name.endswith("S")
    value = choose.choices(samples[:4], k=choose.randint(1, 4)) if is_list else choose.choice(samples)
    node.attribute.append(helper.make_attribute(name, value))


def _insert_node(graph, choose):
    """Between a node and one of its inputs."""
    at, schema = choose.randrange(len(graph.node)), choose.choice(_schemas())
    reader, name = graph.node[at], f"v{choose.randrange(1 << 20)}"
    count = choose.randint(schema.min_input, min(schema.max_input, schema.min_input + 2))
    position = choose.randrange(len(reader.input))
    inputs = [reader.input[position], *choose.choices(_values(graph, at), k=count)][:count]
    node = helper.make_node(schema.name, inputs, [name])
    for _ in range(choose.randrange(3) if schema.attributes else 0):
        _state_attribute(node, schema, choose)
    reader.input[position] = name
    graph.node.insert(at, node)


def _add_attribute(graph, choose):
    node = choose.choice(graph.node)
    if onnx.defs.has(node.op_type):
        _state_attribute(node, onnx.defs.get_schema(node.op_type), choose)


def _rewire(graph, choose):
    node = graph.node[at := choose.randrange(len(graph.node))]
    node.input[choose.randrange(len(node.input))] = choose.choice(_values(graph, at))


def _give_integers(graph, choose):
    node, name = choose.choice(graph.node), f"k{choose.randrange(1 << 20)}"
    numbers = np.array(choose.choices(_SAMPLES["INT"], k=choose.randint(1, 4)))
    graph.initializer.append(numpy_helper.from_array(numbers if choose.random() < 0.8 else numbers[0], name))
    node.input[choose.randrange(len(node.input))] = name


def _change_length(graph, choose):
    dim = choose.choice(choose.choice(graph.input).type.tensor_type.shape.dim)
    dim.Clear()
    if (length := choose.choice(_DIMS)) is not None:
        setattr(dim, "dim_param" if isinstance(length, str) else "dim_value", length)


def _rename(graph, choose):
    value, new = choose.choice([*graph.initializer, *graph.input]), choose.choice(_NAMES)
    for node in graph.node:
        node.input[:] = [new if name == value.name else name for name in node.input]
    value.name = new


_CHANGES = [
    *[damaged_graphs.damage, _insert_node] * 2,
    *(_add_attribute, _rewire, _give_integers, _change_length, _rename),
]
