"""Whatever a rewritten node holds, a conversion succeeds or raises one of the package's errors."""

import os
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import converter
from converter.errors import WeightportError
from tests.graph import test_codes, test_fused, test_old
from tests.graph.running import codes, fed, noise, one_op
from tests.layers.graphs import plan
from tests.layers.test_cells import looped
from tests.layers.test_malformed import SHAPES, TYPES, VALUES

MODELS = [
    *(
        model
        for cases in (test_fused.CASES, test_old.RUNNABLE, test_codes.ON_CODES)
        for model, _ in cases.values()
    ),
    one_op("MatMulBnb4", fed(1, 16), codes(16), noise(2), K=16, N=2, block_size=16, quant_type=1)[0],
    one_op(
        "MatMulNBitsMlp",
        fed(1, 32),
        None,
        noise(32),
        *[codes(2, 16), noise(2), noise(2)] * 2,
        K=32,
        N=2,
        block_size=32,
        activation="silu",
    )[0],
    looped().bytes(),
]


def damage(graph, choose):
    node = choose.choice(graph.node)
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    node = choose.choice(bodies[0].node) if bodies else node
    match choose.randrange(5):
        case 0 if node.attribute:
            attribute = choose.choice(node.attribute)
            attribute.CopyFrom(helper.make_attribute(attribute.name, choose.choice(VALUES)))
        case 1 if graph.initializer:
            tensor, dtype = choose.choice(graph.initializer), choose.choice(TYPES)
            array = np.full(
                choose.choice(SHAPES), b"a" if dtype == "object" else choose.choice([0, 1, 3]), dtype
            )
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 2 if node.input:
            names = [value.name for value in (*graph.input, *graph.initializer)]
            node.input[choose.randrange(len(node.input))] = choose.choice(["", *names])
        case 3:
            choose.choice(graph.input).type.tensor_type.ClearField("shape")
        case _:
            del node.input[choose.randrange(6) :]


@pytest.mark.parametrize("part", range(4))
def test_damaged_nodes(part):
    converted = 0
    for seed in range(part, int(os.environ.get("FUZZ_ROUNDS", 600)), 4):
        choose = random.Random(seed)
        model = onnx.load_from_string(choose.choice(MODELS))
        for _ in range(choose.randint(1, 3)):
            damage(model.graph, choose)
        data = model.SerializeToString()
        try:
            with warnings.catch_warnings(action="ignore"):
                assert converter.inspect(data).outline
                for tensor in plan(
                    data, choose.choice(["pytorch", "keras", None]), dequantize=True
                ).tensors.values():
                    assert tensor.numpy().shape == tensor.shape
            converted += 1
        except WeightportError:
            pass
    assert converted
