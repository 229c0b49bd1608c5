import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import converter
from tests.support import wire
from tests.support.models import assert_identical, branch, graph_of, model_bytes, model_of, sparse_tensor
from tests.support.seeds import model_of_many_parts

PLAIN = {
    "f": 0.5,
    "i": -7,
    "s": "é",
    "b": b"\xff",
    "fs": (0.5, 2.0),
    "ints": (1, -(1 << 40)),
    "ss": ("a", ""),
}


def only_node(node):
    return converter.load(model_bytes(nodes=[node])).nodes[0]


@pytest.mark.parametrize("typed", [True, False])
def test_plain_attributes(typed):
    node = helper.make_node("Op", ["x", "", "z"], ["y"], **PLAIN)
    for attribute in () if typed else node.attribute:
        attribute.ClearField("type")
    found = only_node(node)
    assert (found.name, found.inputs, found.attributes) == ("Op_0", ["x", "", "z"], PLAIN)


def test_attributes_whose_zero_is_left_out():
    node = helper.make_node("Op", [], ["y"])
    for name in ("FLOAT", "INT", "STRING", "INTS"):
        node.attribute.add(name=name, type=getattr(AttributeProto, name))
    assert only_node(node).attributes == {"FLOAT": 0.0, "INT": 0, "STRING": "", "INTS": ()}


def test_attributes_that_hold_messages():
    values = {
        "t": numpy_helper.from_array(np.array([0.0, 1.0])),
        "sparse": sparse_tensor("", np.ones(1), [1], [2]),
        "g": graph_of({"k": 1.0}),
        "type": helper.make_tensor_type_proto(TensorProto.INT8, ["n", 2]),
    }
    lists = {f"{name}s": [value, value] for name, value in values.items()}
    found = only_node(helper.make_node("Op", [], ["y"], **values, **lists)).attributes
    for tensor in (found["t"], found["sparse"], *found["ts"], *found["sparses"]):
        assert_identical(tensor, np.array([0.0, 1.0]))
    assert [list(graph.initializers) for graph in (found["g"], *found["gs"])] == [["k"]] * 3
    assert [value.type for value in (found["type"], *found["types"])] == ["int8[n, 2]"] * 3


def test_declared_types_and_metadata():
    model = converter.load(model_of_many_parts().SerializeToString())
    assert [value.type for value in model.inputs + model.outputs] == [
        "float32[n, 1, ?]",
        "sequence of float32[1]",
    ]
    assert (model.metadata, model.node("conv").metadata) == ({"licence": "none"}, {"scope": "top"})
    assert model.opsets == {"": 21, "local": 1}


def test_corrupt_node_metadata_raises_our_error():
    node = helper.make_node("Op", [], ["y"]).SerializeToString() + wire.field(9, b"\x0a\x7f")
    model = converter.load(model_bytes() + wire.field(7, wire.field(1, node)))
    with pytest.raises(converter.ModelError, match="corrupt"):
        print(model.nodes[0].metadata)


def relu(source, result):
    return helper.make_node("Relu", [source], [result], result)


def test_nodes_out_of_order_are_sorted():
    model = converter.load(
        model_bytes(nodes=[relu("b", "c"), relu("a", "b"), relu("x", "a"), relu("x", "d")])
    )
    assert [node.name for node in model.topological_order()] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "nodes",
    [
        [relu("a", "a")],
        [relu("a", "b"), relu("b", "a")],
        [branch("if", graph_of(nodes=[relu("a", "inner")]), graph_of()), relu("if_out", "a")],
    ],
)
def test_cycle(nodes):
    with pytest.raises(converter.ModelError, match="cycle"):
        converter.load(model_bytes(nodes=nodes))


def nested(depth):
    graph = graph_of({"w": 1.0}).SerializeToString()
    for _ in range(depth):
        graph = wire.field(
            1, wire.field(4, b"Loop") + wire.field(5, wire.field(1, b"body") + wire.field(6, graph))
        )
    return model_of().SerializeToString() + wire.field(7, graph)


def test_nesting_limit(tmp_path):
    assert list(converter.convert(nested(100), tmp_path / "out.npz").plan.entries) == ["w"]
    for depth in (101, 3000):
        with pytest.raises(converter.ModelError, match="limit of 100"):
            converter.load(nested(depth))


def test_names_of_any_length_in_any_order(rng):
    def name():
        return (str(rng.integers(1 << 40)) + rng.choice(["", "é", "\n"])).ljust(rng.choice([0, 26, 127, 300]))

    nodes = []
    for _ in range(300):
        parts = [wire.field(number, name().encode()) for number in [1] * rng.integers(4) + [2, 3]]
        parts += [wire.field(4, b"Op"), wire.field(5, helper.make_attribute("i", 1).SerializeToString())]
        order = rng.permutation(len(parts)) if rng.random() < 0.3 else range(len(parts))
        nodes.append(wire.field(1, b"".join(parts[at] for at in order)))
    data = model_bytes() + wire.field(7, b"".join(nodes))
    found = [(n.name, n.inputs, n.outputs, n.op_type, n.attributes) for n in converter.load(data).nodes]
    expected = onnx.load_from_string(data).graph.node
    assert found == [(n.name, list(n.input), list(n.output), "Op", {"i": 1}) for n in expected]


def test_a_node_is_one_object_however_it_is_reached():
    nodes = [helper.make_node("Conv", ["x", "w"], [name], group=1) for name in "ab"]
    model = converter.load(model_bytes({"w": np.ones((1, 1, 1), "float32")}, nodes=nodes))
    first, second = (conv.node for conv in model.convs)
    assert model.nodes == [first, second] and model.producer("b") is second
    assert first.attributes is not second.attributes
