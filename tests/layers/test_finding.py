"""Weights are found behind other operations, in subgraphs and in functions."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from converter.errors import ConversionError
from tests.layers.graphs import Graph, arrays, assert_close


def check_linear(graph, name="m"):
    found = arrays(graph.plan())
    assert_close(graph.x @ found.pop(f"{name}.weight").T + found.pop(f"{name}.bias", 0), graph.run())
    assert not found


def half(graph):
    weight = graph.constant(graph.random.normal(size=(4, 4)).astype("float16"), "m.weight")
    return graph.node("Cast", weight, to=TensorProto.FLOAT)


DETOURS = {
    "identity": lambda g: g.node("Identity", g.weight("m.weight", 4, 4)),
    "cast": half,
    "transpose": lambda g: g.node("Transpose", g.weight("m.weight", 4, 4)),
    "reshape": lambda g: g.node("Reshape", g.weight("m.weight", 2, 2, 4), [-1, 4]),
    "squeeze": lambda g: g.node("Squeeze", g.node("Transpose", g.weight("m.weight", 4, 1, 4)), [1]),
    "slice": lambda g: g.node("Slice", g.weight("m.weight", 4, 4), [-1], [-9], [1], [-1]),
    "concat": lambda g: g.node("Concat", g.weight("m.weight", 4, 1), g.weight("more", 4, 3), axis=-1),
    "scaled": lambda g: g.node("Div", g.weight("by", 4), g.weight("m.weight", 4, 4)),
}


@pytest.mark.parametrize("detour", DETOURS)
def test_a_weight_behind_other_operations(detour):
    graph = Graph(3, 4)
    graph.node("MatMul", "x", DETOURS[detour](graph))
    check_linear(graph)


@pytest.mark.parametrize("equation", ["bi,io->bo", "...i,oi->...o"])
def test_einsum(equation):
    graph = Graph(3, 4)
    graph.node("Einsum", "x", graph.weight("m.weight", 4, 4), equation=equation)
    check_linear(graph)


def test_a_weight_on_the_left():
    graph = Graph(4, 4)
    graph.node("Gemm", graph.weight("m.weight", 4, 4), "x", graph.weight("m.bias", 4, 1), transA=1, transB=1)
    found = arrays(graph.plan())
    assert_close((graph.x @ found["m.weight"].T + found["m.bias"]).T, graph.run())


@pytest.mark.parametrize("shape", [(4, 1), (4, 4)])
def test_a_summand_that_differs_by_row_is_no_bias(shape):
    graph = Graph(4, 4)
    graph.node("Gemm", "x", graph.weight("m.weight", 4, 4), graph.weight("offsets", *shape))
    assert set(graph.plan().entries) == {"m.weight", "offsets"}


@pytest.mark.parametrize(("shape", "key"), [((3, 1, 1), "m.bias"), ((1, 3, 1, 1), "m.bias"), ((3,), "added")])
def test_a_conv_bias_in_its_own_add(shape, key):
    graph = Graph(2, 3, 3, 3)
    graph.node(
        "Add", graph.node("Conv", "x", graph.weight("m.weight", 3, 3, 1, 1)), graph.weight("added", *shape)
    )
    assert_close(arrays(graph.plan())[key], graph.arrays["added"].ravel(), 0)


def test_a_layer_called_twice_is_written_once():
    graph = Graph(3, 4)
    graph.gemm(graph.gemm("x", "m", 4, 4), "m", 4, 4)
    assert list(graph.plan().entries) == ["m.weight", "m.bias"]


def test_a_matrix_used_both_ways_is_written_both_ways():
    graph = Graph(3, 4)
    graph.node("Gemm", graph.node("Gemm", "x", graph.weight("m.weight", 4, 4)), "m.weight", transB=1)
    first, second = arrays(graph.plan()).values()
    assert_close(graph.x @ first.T @ second.T, graph.run())


def test_subgraphs_with_their_own_and_outer_weights():
    graph = Graph(3, 4)
    graph.weight("outer.weight", 4, 4)

    def branch(weight, *own):
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node("MatMul", ["x", weight], ["y"])], "b", [], [output], own)

    inner = graph.random.normal(size=(4, 4)).astype("float32")
    own = branch("inner.weight", numpy_helper.from_array(inner, "inner.weight"))
    graph.node("If", True, then_branch=own, else_branch=branch("outer.weight"))
    found = arrays(graph.plan())
    assert_close(graph.x @ found["inner.weight"].T, graph.run())
    assert_close(found["outer.weight"], graph.arrays["outer.weight"].T, 0)


def test_functions_with_their_callers_attributes():
    graph, node = Graph(3, 4), helper.make_node("Gemm", ["a", "w"], ["y"])
    node.attribute.append(helper.make_attribute_ref("transB", 2))
    node.attribute[0].ref_attr_name = "flipped"
    opsets = [helper.make_opsetid("", 17)]
    graph.functions = [helper.make_function("own", "Dense", ["a", "w"], ["y"], [node], opsets, ["flipped"])]
    y = graph.node("Dense", "x", graph.weight("a.weight", 4, 4), domain="own", flipped=1)
    graph.node("Dense", y, graph.weight("b.weight", 4, 4), domain="own", flipped=0)
    found = arrays(graph.plan())
    assert_close(graph.x @ found["a.weight"].T @ found["b.weight"].T, graph.run())


def test_another_domains_conv_is_no_layer():
    graph = Graph(1, 2, 3, 3)
    graph.conv("x", "m", 4, 2, 1, 1, domain="custom")
    with pytest.raises(ConversionError, match=r"'m.weight' is a weight of an operator that no layout knows"):
        graph.plan("mlx")
    named = graph.plan("mlx", config={"layers": {"m.weight": "w", "m.bias": {"drop": True}}})
    assert_close(arrays(named)["w"], graph.arrays["m.weight"], 0)


def test_settings_are_left_out_and_counted():
    graph = Graph(1, 2, 3, 3)
    y = graph.node(
        "Resize", graph.conv("x", "m", 4, 2, 1, 1), "", graph.constant(np.float32([1, 1, 2, 2]), "by")
    )
    y = graph.node("Mul", y, graph.constant(np.float32(2), "two"))
    graph.node("Reshape", graph.node("Mul", y, graph.weight("gain", 1)), graph.constant([1, -1], "shape"))
    planned = graph.plan()
    assert list(planned.entries) == ["m.weight", "m.bias", "gain"]
    assert planned.unwritten() == {
        "by": "shape constant",
        "two": "rank-0 constant",
        "shape": "shape constant",
    }


@pytest.mark.parametrize(
    ("layout", "attributes", "note"),
    [
        ("keras", {"pads": [1, 1], "strides": [2]}, "explicit padding [1]"),
        ("keras", {"pads": [0, 1], "strides": [2]}, 'padding "same"'),
        ("flax", {}, 'padding "valid"'),
        ("pytorch", {"auto_pad": "SAME_LOWER", "strides": [2]}, "padding [1] before and [0] after"),
    ],
)
def test_padding_that_differs_from_the_default_is_noted(layout, attributes, note):
    graph = Graph(1, 2, 6)
    graph.conv("x", "m", 4, 2, 3, **attributes)
    assert note in "".join(graph.plan(layout).notes)


def test_a_weight_that_a_loop_carries_unchanged_is_a_layers():
    def declared(*names):
        return [helper.make_empty_tensor_value_info(name) for name in names]

    steps = [helper.make_node("MatMul", ["h", "w"], ["next"]), helper.make_node("Identity", ["w"], ["same"])]
    body = helper.make_graph(steps, "body", declared("i", "go", "h", "w"), declared("go", "next", "same"))
    graph = Graph(2, 3)
    inputs = [graph.constant(np.int64(2)), "", "x", graph.weight("fc.weight", 3, 3)]
    graph.nodes.append(helper.make_node("Loop", inputs, ["y", "spare"], body=body))
    assert list(graph.plan().entries) == ["fc.weight"]
    np.testing.assert_array_equal(graph.plan().tensors["fc.weight"], graph.arrays["fc.weight"].T)


def test_a_convs_bias_is_found_behind_a_crop():
    graph = Graph(1, 2, 5, 1)
    y = graph.node("Conv", "x", graph.weight("conv.weight", 3, 2, 2, 1))
    graph.node(
        "Add", graph.node("Squeeze", graph.node("Slice", y, [0], [1], [3]), [3]), graph.weight("b", 1, 3, 1)
    )
    np.testing.assert_array_equal(graph.plan().tensors["conv.bias"], graph.arrays["b"].ravel())


def test_the_config_can_ask_for_a_rank_0_constant():
    graph = Graph(2, 3)
    graph.node("Mul", graph.gemm("x", "fc", 4, 3), graph.constant(np.float32(2.5), "c"))
    assert "c" in graph.plan().unwritten()
    assert graph.plan(config={"layers": {"c": "scale"}}).tensors["scale"].numpy() == 2.5
