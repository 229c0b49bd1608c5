"""Whatever the nodes hold, a conversion succeeds or raises one of the package's errors."""

import os
import random
import sys
import warnings

import numpy as np
import pytest
from onnx import helper

from converter.errors import WeightportError
from converter.frameworks import FRAMEWORKS
from tests.layers.graphs import Graph
from tests.layers.test_norm_forms import FORMS

ATTRIBUTES = """axis axes perm group strides pads dilations kernel_shape auto_pad output_shape output_padding
    alpha beta transB epsilon momentum activations direction block_size bits K N to num_groups equation"""
VALUES = [
    0,
    1,
    -1,
    2,
    99,
    1 << 62,
    0.5,
    float("nan"),
    "",
    "SAME_UPPER",
    [0],
    [1, 0],
    [-9, 0, 3],
    [0.5],
    ["a"],
]
SHAPES = [(), (0,), (1,), (2,), (4,), (1, 1), (4, 4), (0, 4), (4, 1, 1), (1, 4, 4), (4, 4, 1, 1)]
TYPES = ["float32", "float32", "float16", "int64", "uint8", "bool", "complex64", "object"]


def everything():
    g = Graph(2, 4, 4, 4)
    codes, scale, zero = np.ones((4, 4, 1, 1), "uint8"), np.ones(4, "float32"), np.ones(4, "uint8")
    one = np.float32(1), np.uint8(0)
    y = g.batch_norm(g.conv(g.node("Pad", "x", [0] * 8), "a", 4, 4, 1, 1), "b", 4)
    y = g.node("PRelu", g.node("ConvTranspose", y, g.weight("c", 4, 4, 1, 1)), g.weight("d", 4, 1, 1))
    y = g.node("Conv", y, g.node("DequantizeLinear", codes, scale, zero, axis=0))
    y = g.node("QLinearConv", y, *one, codes, scale, zero, *one, np.ones(4, "int32"))
    y = g.node("GroupNormalization", y, scale[:2], scale[:2], num_groups=2)
    y = g.node("Add", g.node("Mul", y, g.weight("e", 4, 1, 1)), g.weight("f", 4, 1, 1))
    y = g.batch_norm(g.gemm(g.node("Reshape", y, [0, -1]), "g", 4, 64), "h", 4)
    y = g.node("MatMulNBits", y, np.ones((4, 1, 8), "uint8"), scale, zero, K=4, N=4, block_size=16)
    y = g.node("MatMul", y, g.node("Transpose", g.node("Mul", g.weight("i", 4, 4), scale)))
    y = g.node("LayerNormalization", g.node("Gather", g.weight("j", 4, 4), y), scale, scale)
    g.node("LSTM", y, g.weight("k", 1, 16, 4), g.weight("l", 1, 16, 4), g.weight("m", 1, 32))
    return g


def damage(graph, choose):
    node = choose.choice(graph.nodes)
    match choose.randrange(4):
        case 0:
            node.attribute.append(
                helper.make_attribute(choose.choice(ATTRIBUTES.split()), choose.choice(VALUES))
            )
        case 1:
            dtype = choose.choice(TYPES)
            fill = b"a" if dtype == "object" else choose.choice([0, 1, 3])
            graph.arrays[choose.choice(list(graph.arrays))] = np.full(choose.choice(SHAPES), fill, dtype)
        case 2 if node.input:
            node.input[choose.randrange(len(node.input))] = choose.choice(["", "x", *graph.arrays])
        case _:
            del node.input[choose.randrange(3) :]


@pytest.mark.parametrize("form", [None, *FORMS])
def test_damaged_nodes(form):
    converted = 0
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 300)) // (10 if form else 1)):
        choose, graph = random.Random(seed), Graph(2, 4, 5, 6) if form else everything()
        if form:
            FORMS[form][0](graph)
        for _ in range(choose.randint(1, 4)):
            damage(graph, choose)
        options = choose.choice([{}, {"fold_batchnorm": True}, {"batchnorm_epsilon": 1e-3}])
        layout = choose.choice([*FRAMEWORKS, *[None] * (not options)])
        try:
            with warnings.catch_warnings(action="ignore"):
                for tensor in graph.plan(layout, dequantize=True, **options).tensors.values():
                    assert tensor.numpy().shape == tensor.shape
            converted += 1
        except WeightportError:
            pass
    assert converted


def chain(op, *constants):
    def build(graph, count):
        y = graph.conv("x", "first", 2, 2, 1)
        for _ in range(count):
            y = graph.node(op, y, *constants)
            graph.node("Sqrt", graph.node("Add", y, np.float32(1)))
            graph.node("Conv", y, graph.weight(f"w{len(graph.nodes)}", 2, 2, 1))

    return build


def fan(graph, count):
    flat = graph.node("Flatten", graph.conv("x", "first", 2, 2, 1))
    y = flat
    for _ in range(count):
        y = graph.node("Concat", y, y, axis=1)
        graph.node("Add", graph.gemm(flat, "shared", 2, 4), graph.gemm(flat, f"m{len(graph.nodes)}", 2, 4))


@pytest.mark.parametrize("build", [chain("Identity"), chain("Relu"), chain("Mul", np.float32(2)), fan])
def test_the_work_grows_linearly(build):
    def calls(count):
        graph, total = Graph(1, 2, 2), 0
        build(graph, count)
        graph.plan("mlx")

        def tick(*_):
            nonlocal total
            total += 1

        sys.setprofile(tick)
        try:
            graph.plan("mlx")
        finally:
            sys.setprofile(None)
        return total

    assert calls(400) < 4.6 * calls(100)
