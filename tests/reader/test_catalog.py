import numpy as np
from onnx import helper, numpy_helper

import converter
from tests.support.models import (
    assert_identical,
    branch,
    constant,
    function_of,
    graph_of,
    model_bytes,
    model_of,
    sparse_tensor,
)
from tests.support.seeds import model_of_many_parts


def first_values(data):
    return {name: tensor.numpy().flat[0] for name, tensor in converter.load(data).weights.items()}


def test_weights_are_found_wherever_they_live():
    assert first_values(model_of_many_parts().SerializeToString()) == {
        "w": 1,
        "s": 0,
        "c": 2,
        "list": 1,
        "if/then_branch/k": 3,
        "if/else_branch/k": 4,
        "First_3.tables.0": 1,
        "a": 5,
        "b": 6,
    }


def test_top_level_names_win_and_nothing_is_lost_at_any_depth():
    inner = graph_of({"w": 0.0})
    for depth in range(1, 6):
        inner = graph_of({"w": float(depth)}, [branch("if", inner, graph_of({"w": depth + 0.5}))])
    nodes = [branch("if", inner, graph_of()), constant("if/then_branch/w", 9.0)]
    found = first_values(model_bytes({"w": 8.0}, nodes))
    assert (found["w"], found["if/then_branch/w"]) == (8, 9)
    assert sorted(found.values()) == [0, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 8, 9]


def test_only_shape_and_index_constants_are_left_out():
    nodes = [
        constant("shape", np.array([1, -1])),
        constant("flag", True),
        constant("scale", np.float32(2)),
        constant("table", np.arange(65)),
        constant("zero_point", np.int8(3)),
        constant("bias", np.ones(4, np.int32)),
        helper.make_node("DequantizeLinear", ["bias", "scale"], ["real_bias"]),
        helper.make_node("ConstantOfShape", ["shape"], ["z"], value=numpy_helper.from_array(np.ones(1))),
    ]
    model = converter.load(model_bytes({"axes": np.array([0])}, nodes))
    assert set(model.weights) == {"axes", "scale", "table", "zero_point", "bias"}
    assert set(model.tensors) - set(model.weights) == {"shape", "flag"}


def test_every_form_of_constant():
    forms = {
        "value_float": (1.5, np.array(1.5, np.float32)),
        "value_floats": ([1.5, 2.0], np.array([1.5, 2], np.float32)),
        "value_int": (-3, np.array(-3, np.int64)),
        "value_ints": ([-3, 1 << 40], np.array([-3, 1 << 40], np.int64)),
        "value_string": ("é", np.array("é", object)),
        "value_strings": (["a", "b"], np.array(["a", "b"], object)),
        "sparse_value": (sparse_tensor("", np.ones(1), [1], [2]), np.array([0.0, 1.0])),
    }
    nodes = [helper.make_node("Constant", [], [name], **{name: form[0]}) for name, form in forms.items()]
    tensors = converter.load(model_bytes(nodes=nodes)).tensors
    assert_identical(tensors, {name: form[1] for name, form in forms.items()})


def test_function_defaults_and_training_graphs():
    default = helper.make_attribute("table", numpy_helper.from_array(np.ones(2)))
    model = model_of(
        {"w": 2.0}, functions=[function_of("F", [constant("w", 3.0)], attribute_protos=[default])]
    )
    model.training_info.add(algorithm=graph_of({"rate": 4.0}))
    assert first_values(model.SerializeToString()) == {"w": 2, "F/w": 3, "F.table": 1, "rate": 4}


def test_repeated_and_unnamed_initializers_are_all_kept():
    tensors = [numpy_helper.from_array(np.array(value), name) for value, name in enumerate(["w", "w", ""])]
    assert first_values(model_bytes(tensors)) == {"w": 1, "w~2": 0, "unnamed": 2}


def test_classic_models_keep_their_parameters_in_attributes():
    node = helper.make_node(
        "LinearRegressor", ["x"], ["y"], "fit", domain="ai.onnx.ml", coefficients=[2.0, 3.0]
    )
    assert first_values(model_bytes(nodes=[node])) == {"fit.coefficients": 2}


def test_a_small_integer_table_is_a_weight():
    nodes = [constant("table", np.arange(5)), helper.make_node("Gather", ["table", "x"], ["y"])]
    assert list(converter.load(model_bytes(nodes=nodes)).weights) == ["table"]
