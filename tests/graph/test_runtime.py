"""Any part of a float graph can be run."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from converter.errors import ModelError
from converter.proof.runtime import Session
from tests.graph.running import Fed, after, assert_rewritten, before, graph_of, noise, one_op
from tests.layers.graphs import Graph, assert_close


def body(nodes, inputs, outputs):
    def declared(name):
        kind = {"i": TensorProto.INT64, "go": TensorProto.BOOL}.get(name)
        return helper.make_tensor_value_info(name, kind or TensorProto.FLOAT, [] if kind else None)

    return helper.make_graph(nodes, "body", list(map(declared, inputs)), list(map(declared, outputs)))


def chain():
    graph = Graph(2, 40)
    graph.gemm(graph.node("Tanh", graph.gemm("x", "a", 40, 40)), "b", 3, 40)
    return graph, graph_of(graph.bytes())


def test_a_part_with_any_shape_and_other_weights():
    source, graph = chain()
    first, tanh, _ = graph.ops
    weight, bias = first.inputs[1:]
    other = noise(40, 40)
    running = Session(
        graph, [first, tanh], [tanh.output, bias, graph.inputs[0], tanh.output], {weight: other}
    )
    for x in (noise(1, 40), noise(5, 40)):
        result, constant, given, again = running.run({graph.inputs[0]: x})
        assert_close(result, np.tanh(x @ other.T + source.arrays["a.bias"]))
        assert_close(constant, source.arrays["a.bias"], 0)
        assert given is x
        assert again is result


def test_a_new_operation_leaves_the_graph_alone():
    source, graph = chain()
    first = graph.ops[0]
    product = first.like("Gemm", first.inputs[:2], first.attributes)
    assert list(graph.inputs[0].consumers) == [first]
    (result,) = Session(graph, [product], product.outputs).run({graph.inputs[0]: source.x})
    assert_close(result, source.x @ source.arrays["a.weight"].T)


def test_failures_name_their_cause():
    _, graph = chain()
    running = Session(graph, graph.ops, graph.outputs)
    with pytest.raises(ModelError, match="no value is given for 'x'"):
        running.run({})
    with pytest.raises(ModelError, match=r"onnxruntime cannot run it.*Gemm"):
        running.run({graph.inputs[0]: noise(2, 7)})


def test_half_precision_is_widened():
    x, weight = np.float16([[2048, 1]]), np.float16([[1], [1]])
    model, feed = one_op("MatMul", Fed(x), weight, domain="")
    assert not graph_of(model).is_exact
    assert after(model, feed)[0].item() == 2049
    fill = numpy_helper.from_array(np.float16([1]))
    assert after(*one_op("ConstantOfShape", Fed([2]), value=fill, domain=""))[0].dtype == "float32"


def test_bodies_read_the_values_around_them():
    graph, node = Graph(2, 3), helper.make_node
    outer = graph.node("Tanh", "x")
    branches = {
        "then_branch": body([node("MatMul", ["h", "w"], ["then"])], [], ["then"]),
        "else_branch": body([node("Add", ["h", outer], ["else"])], [], ["else"]),
    }
    steps = [
        node("Less", ["i", graph.constant(np.int64(2))], ["early"]),
        node("If", ["early"], ["next"], **branches),
        node("Identity", ["w"], ["same"]),
    ]
    loop = body(steps, ["i", "go", "w", "h"], ["go", "same", "next"])
    inputs = [graph.constant(np.int64(3)), graph.constant(np.True_), graph.weight("m", 3, 3), "x"]
    graph.nodes.append(node("Loop", inputs, ["spare", "y"], body=loop))
    graph.node("MatMul", "y", "spare")
    assert_rewritten(graph.bytes(), {"x": graph.x})
    floats = graph_of(graph.bytes())
    assert [op.type for op in floats.main.ops] == ["Tanh", "Loop", "MatMul"]
    assert len(floats.ops) == 7
    assert {outer, "m"} <= {value.name for value in floats.main.ops[1].reads()}
    assert "m" not in [value.name for value in floats.main.ops[1].inputs]


def test_a_sequence_can_be_fed():
    graph = Graph(4, 3)
    graph.node("ConcatFromSequence", graph.node("SplitToSequence", "x"), axis=1)
    floats = graph_of(graph.bytes())
    split, join = floats.ops
    (parts,) = Session(floats, [split], split.outputs).run({floats.inputs[0]: graph.x})
    (joined,) = Session(floats, [join], join.outputs).run({split.output: parts})
    assert_close(joined, before(graph.bytes(), {"x": graph.x})[0], 0)
