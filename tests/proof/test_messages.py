"""Our encoder of ONNX messages, against the onnx package's."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from converter.proof import messages

DTYPES = ["float32", "float64", "int64", "uint8", "bool", ml_dtypes.int4, ml_dtypes.float8_e4m3fn, object]


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (200, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors(dtype, shape, rng):
    numbers = np.asarray(rng.integers(0, 8, shape))
    array = numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)
    found = numpy_helper.to_array(onnx.TensorProto.FromString(messages.tensor(array, "é")))
    assert (found.dtype, found.shape, found.tolist()) == (array.dtype, array.shape, array.tolist())


@pytest.mark.parametrize("value", [0, -1, 2**62, 0.25, "é", b"\xff", [1, -300], [0.5, 2], ["a", "b"]])
def test_attributes(value):
    assert onnx.AttributeProto.FromString(messages.attribute("a", value)) == helper.make_attribute("a", value)


def test_a_whole_model():
    stated = messages.optional_type(messages.sequence_type(messages.tensor_type(messages.FLOAT, [2, 300])))
    body = messages.graph([messages.node("Neg", ["x"], ["y"], "inner")], (), [messages.value_info("y")])
    tensors = [messages.as_tensor(np.ones(2, "f4"))] * 2
    values = {"g": messages.as_graph(body), "t": tensors, "p": messages.as_type(stated)}
    node = messages.node(
        "Op", ["x", ""], ["z"], "n", "d", [messages.attribute(*pair) for pair in values.items()]
    )
    graph = messages.graph([node], [messages.value_info("x", stated)], ()) + messages.graph(
        (), (), (), [tensors[0].data]
    )
    model = onnx.load_from_string(messages.model(graph, {"": 17, "d": 1}))

    wanted = helper.make_optional_type_proto(
        helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, [2, 300]))
    )
    (found,) = model.graph.node
    inner, given, declared = map(helper.get_attribute_value, found.attribute)
    assert (found.op_type, found.input, found.output, found.domain) == ("Op", ["x", ""], ["z"], "d")
    assert inner.node[0].name == "inner" and declared == model.graph.input[0].type == wanted
    assert given == [model.graph.initializer[0]] * 2
    assert {each.domain: each.version for each in model.opset_import} == {"": 17, "d": 1}
