"""`converter.load` agrees with the onnx package, field by field."""

import gc
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from converter import ModelError, load

SHARED_MODELS = sorted((Path(__file__).parents[3] / "shared/models").rglob("*.onnx"))
TYPE_OF_FIELD = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
WEIGHT = np.arange(6, dtype="float32").reshape(2, 3)


def properties(proto):
    return {entry.key: entry.value for entry in proto.metadata_props}


def assert_tensor(tensor, proto):
    if isinstance(proto, onnx.SparseTensorProto):
        expected = np.zeros(proto.dims, "float32")
        expected.flat[numpy_helper.to_array(proto.indices)] = numpy_helper.to_array(proto.values)
    else:
        expected = numpy_helper.to_array(proto)
    assert (tensor.shape, tensor.size, tensor.dtype.numpy()) == (
        expected.shape,
        expected.size,
        expected.dtype,
    )
    if tensor.dtype.is_string:
        assert tensor.numpy().tolist() == expected.tolist()
    else:
        assert np.asarray(tensor).tobytes() == expected.tobytes()
        assert tensor.nbytes == len(numpy_helper.from_array(expected).raw_data)


def assert_type(value, proto):
    kind = proto.WhichOneof("value")
    assert (value.kind == "tensor") == (kind in ("tensor_type", None))
    while kind in ("sequence_type", "optional_type", "map_type"):
        proto = proto.map_type.value_type if kind == "map_type" else getattr(proto, kind).elem_type
        kind = proto.WhichOneof("value")
    tensor = proto.tensor_type
    dims = tuple(getattr(d, field) if (field := d.WhichOneof("value")) else None for d in tensor.shape.dim)
    assert value.shape == (dims if tensor.HasField("shape") else None)
    if tensor.elem_type:
        assert value.dtype.numpy() == helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    else:
        assert value.dtype is None


def assert_values(values, protos):
    assert [(v.name, v.doc_string) for v in values] == [(p.name, p.doc_string) for p in protos]
    for value, proto in zip(values, protos):
        assert_type(value, proto.type)


def assert_attribute(value, expected):
    if isinstance(expected, list):
        assert type(value) is tuple
        for pair in zip(value, expected, strict=True):
            assert_attribute(*pair)
    elif isinstance(expected, TensorProto | onnx.SparseTensorProto):
        assert_tensor(value, expected)
    elif isinstance(expected, onnx.GraphProto):
        assert_graph(value, expected)
    elif isinstance(expected, onnx.TypeProto):
        assert_type(value, expected)
    elif isinstance(expected, bytes):
        assert (value.encode() if isinstance(value, str) else value) == expected
    else:
        assert (type(value), repr(value)) == (type(expected), repr(expected))


def assert_nodes(nodes, protos):
    for node, proto in zip(nodes, protos, strict=True):
        assert node.name == proto.name if proto.name else node.name
        assert (node.op_type, node.doc_string) == (proto.op_type, proto.doc_string)
        assert node.domain == ("" if proto.domain == "ai.onnx" else proto.domain)
        assert (node.inputs, node.outputs) == (list(proto.input), list(proto.output))
        assert node.metadata == properties(proto)
        assert list(node.attributes) == [attribute.name for attribute in proto.attribute]
        for attribute in proto.attribute:
            if not attribute.type:  # The first IR version had no such field.
                (field,) = {field.name for field, _ in attribute.ListFields()} - {"name", "doc_string"}
                attribute.type = getattr(AttributeProto, TYPE_OF_FIELD.get(field, field.upper()))
            if attribute.ref_attr_name:
                assert node.attributes[attribute.name].name == attribute.ref_attr_name
            else:
                assert_attribute(node.attributes[attribute.name], helper.get_attribute_value(attribute))


def assert_graph(graph, proto):
    assert (graph.name, graph.doc_string, graph.metadata) == (proto.name, proto.doc_string, properties(proto))
    stored = {tensor.name: tensor for tensor in proto.initializer}
    assert list(graph.initializers) == list(stored)
    for name, tensor in stored.items():
        assert_tensor(graph.initializers[name], tensor)
    assert_values(graph.inputs, [value for value in proto.input if value.name not in stored])
    assert_values(graph.outputs, proto.output)
    assert_values(graph.value_info.values(), {value.name: value for value in proto.value_info}.values())
    assert_nodes(graph.nodes, proto.node)
    for node in graph.nodes:
        assert all(graph.producer(name) is node for name in node.outputs if name)
        assert all(node in graph.consumers(name) for name in node.inputs if name)


def every_node(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in attribute.g, *attribute.graphs:
                yield from every_node(graph.node)


def assert_model(model, proto):
    for field in "ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string":
        assert getattr(model, field) == getattr(proto, field)
    assert model.opsets == {opset.domain: opset.version for opset in proto.opset_import}
    assert model.metadata == properties(proto)
    assert_graph(model.graph, proto.graph)
    for function, expected in zip(model.functions, proto.functions, strict=True):
        assert (function.domain, function.name) == (expected.domain, expected.name)
        assert (function.inputs, function.outputs) == (list(expected.input), list(expected.output))
        assert_nodes(function.body.nodes, expected.node)
    nodes = [node for root in (proto.graph, *proto.functions) for node in every_node(root.node)]
    assert model.op_counts == Counter(node.op_type for node in nodes)
    for tensor in proto.graph.initializer:
        assert_tensor(model.tensors[tensor.name], tensor)


def value(name, shape=(2, 3)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_with(nodes, inputs=(), outputs=()):
    graph = helper.make_graph(nodes, "g", inputs, outputs, [numpy_helper.from_array(WEIGHT, "w")])
    return helper.make_model(graph, producer_name="tests")


def adder():
    return model_with([helper.make_node("Add", ["x", "w"], ["y"])], [value("x"), value("w")], [value("y")])


@pytest.mark.parametrize("path", SHARED_MODELS, ids=lambda path: path.name)
def test_real_models(path):
    model = load(path)
    assert model.file_size == path.stat().st_size
    assert_model(model, onnx.load(path))


def test_metadata_and_every_attribute_type():
    tensor = numpy_helper.from_array(np.array(["é", ""], object))
    parts = numpy_helper.from_array(np.float32([5, 6])), numpy_helper.from_array(np.int64([1, 4]))
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    graph = helper.make_graph([helper.make_node("Neg", ["w"], ["inner"])], "body", [], [value("inner")])
    sequence = helper.make_sequence_type_proto(value("").type)
    singles = {"f": 0.1, "i": -(2**63), "s": "é", "t": tensor, "g": graph, "sparse": sparse, "tp": sequence}
    lists = {f"{name}_list": [item, item] for name, item in singles.items()}
    node = helper.make_node(
        "Op", [], ["y"], "n", "about n", "my.ops", blob=b"\xff", zero=0, **singles, **lists
    )
    node.attribute.append(helper.make_attribute("none", [], attr_type=AttributeProto.INTS))
    assert {a.type for a in node.attribute} == set(AttributeProto.AttributeType.values()) - {0}
    proto = model_with([node])
    proto.producer_version, proto.domain, proto.model_version, proto.doc_string = "1.2", "org.x", 7, "about"
    proto.opset_import.append(helper.make_opsetid("my.ops", 3))
    helper.set_model_props(proto, {"licence": "MIT"})
    model = load(proto.SerializeToString())
    assert_model(model, proto)
    assert model.domains == {"", "my.ops"}
    assert model.consumers("w") == [model.node("n")]


def test_kinds_of_dimension_stay_distinct():
    inputs = [value("mixed", ["batch", None, 0, 3]), value("any", None), value("scalar", []), value("w")]
    model = load(model_with([], inputs).SerializeToString())
    assert {v.name: v.shape for v in model.inputs} == {
        "mixed": ("batch", None, 0, 3),
        "any": None,
        "scalar": (),
    }


def test_unnamed_nodes_out_of_order_with_omitted_inputs():
    nodes = [
        helper.make_node("Clip", ["b", "", "w"], ["c"]),
        helper.make_node("Neg", ["a"], ["b"]),
        helper.make_node("Neg", ["w"], ["a"]),
    ]
    model = load(model_with(nodes).SerializeToString())
    clip, second, first = model.nodes
    assert [node.name for node in model.nodes] == ["Clip_0", "Neg_1", "Neg_2"]
    assert model.topological_order() == [first, second, clip]
    assert clip.inputs == ["b", "", "w"]
    assert (model.node("Neg_1"), model.nodes_of_type("Neg")) == (second, [second, first])
    assert (model.producer("w"), model.consumers("w"), model.consumers("")) == (None, [clip, first], [])


def test_bytes_with_a_folder_for_external_data(tmp_path):
    onnx.save(adder(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    data = (tmp_path / "m.onnx").read_bytes()
    assert_model(load(data, tmp_path), adder())
    with pytest.raises(ModelError, match=r"w\.bin"):
        load(data).tensors["w"].numpy()


@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_text_forms(tmp_path, suffix):
    onnx.save(adder(), path := tmp_path / f"m{suffix}")
    assert_model(load(path), adder())


def test_arrays_are_copies_that_outlive_the_model(tmp_path):
    onnx.save(adder(), tmp_path / "m.onnx")
    with load(tmp_path / "m.onnx") as model:
        array = model.tensors["w"].numpy()
        assert not np.shares_memory(array, np.asarray(model.tensors["w"]))
    with pytest.raises(ModelError, match="closed"):
        model.tensors["w"]
    del model
    gc.collect()
    assert np.array_equal(array, WEIGHT)
    assert array.flags.writeable


def test_printing_elides_long_data():
    model = load(model_with([helper.make_node("Op", ["w"], ["y"], table=range(5000))]).SerializeToString())
    assert "1 node, 1 weight" in repr(model)
    assert repr(model.tensors["w"]) == "Tensor('w', float32[2, 3])"
    assert "table=(0, 1" in repr(model.nodes[0])
    assert len(repr(model.nodes[0])) < 120
