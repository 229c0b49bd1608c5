import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import converter
from converter.layers.finding import RECOGNISERS
from converter.reader.attributes import type_problem
from converter.reader.validity import invalidity_named
from tests.support.models import model_bytes, model_of

_SAMPLES = {"INT": 1, "INTS": (1,), "FLOAT": 0.5, "FLOATS": (0.5,), "STRING": "a", "STRINGS": ("a",)}


def test_every_schema_of_onnx_and_onnxruntime_passes():
    problems = {
        (schema.name, type_problem(schema.name, {name: _SAMPLES.get(attribute.type.name, object())}))
        for schema in (*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema())
        if schema.domain in ("", "com.microsoft")
        for name, attribute in schema.attributes.items()
    }
    assert {found for found in problems if found[1]} == set()


def conv(**attributes):
    node = helper.make_node("Conv", ["x", "w"], ["y"], "c", **attributes)
    return model_bytes({"w": np.ones((2, 2, 1), "float32")}, [node])


@pytest.mark.parametrize("strides", [2, 0.5, "two", [0.5], ["two"]])
def test_a_port_names_an_attribute_of_the_wrong_type(strides):
    with pytest.raises(converter.ConversionError, match="'c': its attribute 'strides' must be a list of int"):
        converter.convert(conv(strides=strides), layout="keras", dry_run=True)


@pytest.mark.parametrize("mistake", [AttributeError, TypeError])
def test_a_mistake_of_ours_is_not_blamed_on_the_model(mistake, monkeypatch):
    def recognise(op):
        raise mistake("ours")

    monkeypatch.setitem(RECOGNISERS, "Conv", recognise)
    with pytest.raises(mistake, match="ours"):
        converter.convert(conv(), layout="keras", dry_run=True)


def pool(**attributes):
    model = model_of({"w": np.ones(1, "float32")}, [helper.make_node("MaxPool", ["x"], ["y"], **attributes)])
    model.graph.input.append(helper.make_tensor_value_info("x", 1, [1, 1, 4]))
    model.graph.output.append(helper.make_tensor_value_info("y", 1, None))
    return converter.load(model.SerializeToString())


def test_a_failure_is_the_models_only_if_onnx_finds_it_invalid():
    with pytest.raises(converter.ModelError, match=r"not valid ONNX.*kernel_shape"), invalidity_named(pool()):
        raise TypeError
    with pytest.raises(TypeError, match="ours"), invalidity_named(pool(kernel_shape=[2])):
        raise TypeError("ours")


@pytest.mark.parametrize(("element_type", "raised"), [(7, converter.ModelError), (1, TypeError)])
def test_onnxruntime_judges_its_own_operators(element_type, raised):
    model = model_of(nodes=[helper.make_node("Gelu", ["x"], ["y"], domain="com.microsoft")])
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.input.append(helper.make_tensor_value_info("x", element_type, [4]))
    model.graph.output.append(helper.make_tensor_value_info("y", element_type, [4]))
    with pytest.raises(raised), invalidity_named(converter.load(model.SerializeToString())):
        raise TypeError
