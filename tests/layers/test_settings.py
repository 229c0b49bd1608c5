"""What an operator's attributes and surroundings say is honoured, or refused."""

import numpy as np
import onnx
import pytest
from onnx import helper

from converter.errors import ConversionError
from tests.graph.running import RUNTIME
from tests.layers.graphs import Graph, arrays, assert_close, load_into_torch, plan

BETWEEN = {
    "an activation": lambda g: g.node(
        "FusedGemm", g.node("Flatten", "x"), g.weight("w", 18, 2), activation="Relu", domain=RUNTIME
    ),
    "a sum": lambda g: g.node(
        "FusedConv", "x", g.weight("w", 2, 2, 1, 1), g.weight("b", 2), "x", domain=RUNTIME
    ),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_no_batch_norm_is_folded_across(between):
    graph = Graph(4, 2, 3, 3)
    graph.batch_norm(BETWEEN[between](graph), "norm", 2)
    assert "norm.running_mean" in graph.plan(fold_batchnorm=True).entries


@pytest.mark.parametrize(("opset", "stated", "outputs"), [(15, {"training_mode": 1}, 2), (11, {}, 4)])
def test_a_batch_norm_in_training_is_not_folded(opset, stated, outputs):
    graph = Graph(4, 2, 3, 3, opset=opset)
    graph.batch_norm(graph.conv("x", "conv", 2, 2, 1, 1), "norm", 2, **stated)
    graph.nodes[-1].output.extend(f"more{at}" for at in range(outputs))
    planned = graph.plan(fold_batchnorm=True)
    assert "norm.running_mean" in planned.entries
    assert "each batch's own statistics" in "".join(planned.notes)


@pytest.mark.parametrize(
    ("axis", "shape", "spanned"),
    [(1, (4,), (3, 4)), (-2, (3, 1), (3, 4)), (-1, (1, 1, 4), (4,)), (2, (4,), (4,))],
)
def test_a_layer_norms_axis(axis, shape, spanned):
    torch = pytest.importorskip("torch")
    graph = Graph(2, 3, 4)
    graph.node(
        "LayerNormalization",
        "x",
        graph.weight("norm.weight", *shape),
        graph.weight("norm.bias", *shape),
        axis=axis,
    )
    module = load_into_torch(torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(spanned)}), graph.plan())
    assert_close(module["norm"](torch.from_numpy(graph.x)).detach(), graph.run())


@pytest.mark.parametrize(("axis", "shape", "declared"), [(1, (4,), [2, "n", 4]), (-1, (3, 4), [2, 3, 4])])
def test_a_layer_norm_that_no_framework_has(axis, shape, declared):
    graph = Graph(2, 3, 4, declared=declared)
    graph.node("LayerNormalization", "x", graph.weight("norm.weight", *shape), axis=axis)
    with pytest.raises(ConversionError, match="does not span the axes"):
        graph.plan()


@pytest.mark.parametrize(("stated", "is_noted"), [({}, True), ({"alpha": 1 / 6}, False)])
def test_a_hard_sigmoids_slope(stated, is_noted):
    graph = Graph(2, 3)
    graph.node("HardSigmoid", graph.gemm("x", "fc", 3, 3), **stated)
    assert ("clip(0.2 x + 0.5, 0, 1)" in "".join(graph.plan().notes)) == is_noted


@pytest.mark.parametrize(
    ("producer", "name", "is_kept"),
    [
        ("pytorch", "temperature", True),
        ("pytorch", "onnx::Mul_7", False),
        ("tf2onnx", "gate/mul/ReadVariableOp:0", True),
        ("tf2onnx", "gate/mul/y:0", False),
    ],
)
def test_a_learned_scalar(producer, name, is_kept):
    graph = Graph(2, 3)
    graph.node("Mul", graph.gemm("x", "fc", 3, 3), graph.constant(np.float32(3.7), name))
    proto = graph.proto()
    proto.producer_name = producer
    assert (name in plan(proto.SerializeToString()).entries) == is_kept


def test_a_batch_norm_that_is_left_as_a_scale_and_a_shift_of_features():
    graph = Graph(2, 2, 3, 3)
    y = graph.node(
        "Mul", graph.node("Flatten", graph.conv("x", "conv", 2, 2, 1, 1)), graph.weight("bn/mul:0", 18)
    )
    graph.gemm(graph.node("Add", y, graph.weight("bn/sub:0", 18)), "fc", 2, 18)
    found = arrays(graph.plan("keras", config={"layers": {"batch_norm#0": "bn"}}))
    scale = found["bn/gamma"] / np.sqrt(found["bn/moving_variance"] + 1e-3)
    assert_close(scale, graph.arrays["bn/mul:0"].reshape(2, 9).T.ravel())
    assert_close(found["bn/beta"], graph.arrays["bn/sub:0"].reshape(2, 9).T.ravel(), 0)


def test_the_branches_of_a_merged_decoder_share_their_layers():
    graph = Graph(2, 4)
    norm, matrix, table = (
        graph.weight("norm.weight_merged_0", 4),
        graph.weight("onnx::MatMul_1_merged_0", 4, 4),
        graph.weight("places.weight_merged_0", 2, 4),
    )

    def branch(name):
        nodes = [
            helper.make_node("Add", ["x", table], [f"{name}0"], "/Add"),
            helper.make_node(
                "LayerNormalization", [f"{name}0", norm], [f"{name}1"], "/norm/LayerNormalization"
            ),
            helper.make_node("MatMul", [f"{name}1", matrix], [name], "/fc/MatMul"),
        ]
        return helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name=name)])

    graph.node("If", np.True_, then_branch=branch("a"), else_branch=branch("b"))
    assert list(graph.plan().entries) == ["norm.weight", "fc.weight", "places.weight"]
