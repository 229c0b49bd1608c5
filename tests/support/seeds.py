"""Small models and configs that between them use every feature. The fuzzer starts from these."""

import hashlib
import json

import numpy as np
import yaml
from onnx import TensorProto, helper, numpy_helper

from tests.support import wire
from tests.support.models import (
    NUMERIC_TYPES,
    ROOT,
    branch,
    constant,
    external_tensor,
    function_of,
    graph_of,
    model_bytes,
    model_of,
    random_array,
    sparse_tensor,
    typed_tensor,
)

EXAMPLE_CONFIGS = ROOT / "configs" / "examples"


def network_weights():
    """The tensors that the example configs are written for."""
    shapes = {"0123": (4, 3, 2, 2), "position": (1, 6, 4), "head.fc.weight": (5, 4), "head.fc.bias": (5,)}
    for block in range(2):
        shapes |= {f"blocks.{block}.qkv.weight": (12, 4), f"blocks.{block}.qkv.bias": (12,)}
        shapes |= {f"blocks.{block}.{part}.weight": (8, 4) for part in ("gate", "up")}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def small_network():
    return model_bytes(network_weights())


def model_of_many_parts(domain="local"):
    """Weights in initializers, Constants, subgraphs, a sparse tensor and functions."""
    ones = np.ones(2, np.float32)
    nodes = [
        constant("c", ones * 2),
        helper.make_node("Conv", ["x", "w"], ["y"], "conv", strides=[2], auto_pad="VALID", group=1),
        branch("if", graph_of({"k": ones * 3}), graph_of(nodes=[constant("k", ones * 4)])),
        helper.make_node("First", [], ["f"], domain=domain, gain=1.5, tables=[numpy_helper.from_array(ones)]),
        helper.make_node("Constant", [], ["list"], value_floats=[1.0, 2.0]),
    ]
    functions = [
        function_of(
            "First", [constant("a", ones * 5), helper.make_node("Last", [], ["o"], domain=domain)], domain
        ),
        function_of("Last", [constant("b", ones * 6)], domain),
    ]
    sparse = sparse_tensor("s", ones, [[0, 1], [1, 2]], [2, 3])
    model = model_of({"w": np.ones((1, 1, 2), np.float32)}, nodes, functions, sparse_initializer=[sparse])
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 1, None]))
    model.graph.output.append(helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, [1]))
    model.graph.node[1].metadata_props.add(key="scope", value="top")
    model.metadata_props.add(key="licence", value="none")
    return model


def models(data_folder):
    rng = np.random.default_rng(0)
    yield model_of_many_parts().SerializeToString()
    yield model_bytes({"words": np.array(["a", "é"], object)})
    yield model_bytes(sparse_initializer=[sparse_tensor("s", np.ones(2, np.float16), [1, 5], [2, 3])])
    for name in NUMERIC_TYPES:
        array = random_array(rng, name, (2, 3))
        yield model_bytes({"raw": array})
        yield wire.model_with(wire.encoded(typed_tensor(array, "typed"), "mixed"))
    for style in ("packed", "unpacked"):
        yield wire.model_with(wire.encoded(typed_tensor(random_array(rng, "int64", (120,)), "long"), style))
    array = np.arange(6, dtype=np.float32)
    (data_folder / "data").write_bytes(array.tobytes())
    checksum = hashlib.sha1(array.tobytes()).hexdigest()
    yield model_bytes([external_tensor(array[2:], "e", "data", offset=8, length=16, checksum=checksum)])


def configs():
    for path in sorted(EXAMPLE_CONFIGS.glob("*.yaml")):
        yield path.read_bytes()
        yield json.dumps(yaml.load(path.read_bytes(), yaml.BaseLoader)).encode()
    yield b"layout: PyTorch\nlayers:\n  Conv#0: &a {name: c, flatten: [2, 2]}\n  x: {<<: *a}\n"
    yield b"rules: [{from: position, ops: [{add: 1}, abs, sqrt, transpose, {norm: [0]}, {sum: [1]}]}]\n"
    yield b"expect: {Conv: 1}\nbatchnorm_epsilon: 1e-5\ndequantize: no\n"
    yield b"\xef\xbb\xbfdtype: fp16\r\nmax_shard_size: 1.5GiB\r\n"
