"""Seeded ONNX models. Each function fills a folder with model.onnx, and what its rows need beside it."""

import json
import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from benchmarks.peers.arcface import state_dict
from benchmarks.peers.models import WithOnnx
from scripts import make_arcface


class Chain:
    """A graph in which each node reads the one before."""

    def __init__(self, *input_shape):
        self.random = np.random.default_rng(0)
        self.model = helper.make_model(
            helper.make_graph([], "chain", [helper.make_tensor_value_info("x", 1, input_shape)], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        self.graph, self.last = self.model.graph, "x"

    def floats(self, *shape):
        return self.random.random(shape, np.float32) - 0.5

    def weight(self, name, array):
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, op, *inputs, **attributes):
        output = f"value_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [output], f"{op}_{output}", **attributes))
        return output

    def then(self, op, *inputs, **attributes):
        self.last = self.node(op, self.last, *inputs, **attributes)

    def save(self, path):
        self.graph.output.append(helper.make_tensor_value_info(self.last, TensorProto.FLOAT, None))
        onnx.save(self.model, path)


def matrices(folder, blocks, width, storage="raw"):
    """Gated MLP blocks of three matrices, `width` by 4 * `width`: 48 * width ** 2 bytes as float32."""
    chain = Chain(1, width)

    def matrix(name, *shape):
        array = chain.floats(*shape)
        if storage == "raw":
            return chain.weight(name, array)
        if storage == "int8":
            quantised = chain.weight(name, (array * 254).astype(np.int8))
            scale = chain.weight(f"{name}_scale", chain.floats(shape[1]) + 1)
            zero = chain.weight(f"{name}_zero_point", (chain.floats(shape[1]) * 16).astype(np.int8))
            return chain.node("DequantizeLinear", quantised, scale, zero, axis=1)
        tensor = chain.graph.initializer.add(name=name, dims=shape, data_type=TensorProto.FLOAT)
        if storage == "float_data":
            tensor.float_data.extend(array.ravel().tolist())
        elif storage == "int32_data":
            tensor.data_type = TensorProto.FLOAT16
            tensor.int32_data.extend(array.astype(np.float16).view(np.uint16).ravel().tolist())
        else:
            tensor.data_location = TensorProto.EXTERNAL
            with open(folder / "model.onnx.data", "ab") as file:
                place = {"location": "model.onnx.data", "offset": file.tell(), "length": array.nbytes}
                file.write(array)
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        return name

    for block in range(blocks):
        gate = chain.node("MatMul", chain.last, matrix(f"layers.{block}.gate.weight", width, 4 * width))
        chain.then("MatMul", matrix(f"layers.{block}.up.weight", width, 4 * width))
        chain.then("Mul", gate)
        chain.then("MatMul", matrix(f"layers.{block}.down.weight", 4 * width, width))
    chain.save(folder / "model.onnx")


def tuned_matrices(folder, blocks, width):
    """With new weights, in files that are named after the edit that would have ported them."""
    matrices(folder, blocks, width)
    weights = {name: array * 0.9 for name, array in WithOnnx(folder / "model.onnx").weights()}
    save_file(weights, folder / "dump.safetensors")
    save_file({name: array.T.copy() for name, array in weights.items()}, folder / "transpose.safetensors")


def one_matrix(folder, side):
    chain = Chain(1, side)
    chain.then("MatMul", chain.weight("weight", chain.floats(side, side)))
    chain.save(folder / "model.onnx")


def four_bits(folder, count, side):
    chain = Chain(1, side)
    for index in range(count):
        packed = chain.random.integers(0, 256, (side, side // 32, 16), np.uint8)
        weight = chain.weight(f"layers.{index}.weight", packed)
        scales = chain.weight(f"layers.{index}.weight_scales", chain.floats(side * side // 32) + 1)
        sizes = {"K": side, "N": side, "bits": 4, "block_size": 32}
        chain.then("MatMulNBits", weight, scales, domain="com.microsoft", **sizes)
    chain.save(folder / "model.onnx")


def convs(folder, count, channels):
    """Convolutions, each with its batch norm."""
    chain = Chain(1, channels, 8, 8)
    for index in range(count):
        kernel = chain.weight(f"convs.{index}.weight", chain.floats(channels, channels, 3, 3))
        chain.then("Conv", kernel, chain.weight(f"convs.{index}.bias", chain.floats(channels)), pads=[1] * 4)
        names = [f"norms.{index}.{role}" for role in ("weight", "bias", "running_mean", "running_var")]
        chain.then("BatchNormalization", *(chain.weight(name, chain.floats(channels) + 1) for name in names))
        chain.then("Relu")
    chain.save(folder / "model.onnx")


def tiny(folder, count):
    """As many nodes as tensors, and a config with a rule for each."""
    chain = Chain(1, 16)
    for index in range(count):
        chain.then("Add", chain.weight(f"layers.{index}.offset", chain.floats(16)))
    chain.save(folder / "model.onnx")
    rules = [f"  - {{from: layers.{index}.offset, to: blocks.{index}.offset}}\n" for index in range(count)]
    (folder / "rules.yaml").write_text("rules:\n" + "".join(rules))


def linears(folder, count, named):
    """Equal linear layers and a template for them. Unless they are named, only their order differs."""
    chain, state = Chain(1, 16), {}
    for index in range(count):
        arrays = {f"layers.{index}.weight": chain.floats(16, 16), f"layers.{index}.bias": chain.floats(16)}
        state |= arrays
        names = list(arrays) if named else [str(2 * index), str(2 * index + 1)]
        chain.then("Gemm", *map(chain.weight, names, arrays.values()), transB=1)
        chain.then("Relu")
    chain.save(folder / "model.onnx")
    _describe_target(folder, state, "Chain", count)


def arcface(folder, width):
    """With a copy of the weights in which one value differs."""
    onnx.save(make_arcface.build(width=width, embedding=8 * width), folder / "model.onnx")
    model = WithOnnx(folder / "model.onnx")
    _describe_target(folder, state_dict(model), "arcface", width)
    weights = {name: array.copy() for name, array in model.weights()}
    weights["fc.bias"][-1] += 1
    save_file(weights, folder / "changed.safetensors")


def decoder(folder, blocks, width, tokens=16, head=32):
    """A Llama-like model whose weights have numbers for names, as PyTorch's exporter leaves its matrices."""
    chain, state = Chain(1, tokens), {}
    chain.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    node = chain.node

    def constant(value, dtype=np.float32):
        return chain.weight(str(len(chain.graph.initializer)), np.array(value, dtype))

    def linear(x, name, inputs, outputs):
        matrix = chain.floats(inputs, outputs) * (12 / inputs) ** 0.5
        state[f"{name}.weight"] = np.ascontiguousarray(matrix.T)
        return node("MatMul", x, constant(matrix))

    def norm(x, name):
        state[f"{name}.weight"] = scale = chain.floats(width) + 1
        mean = node("ReduceMean", node("Mul", x, x), axes=[-1])
        return node("Mul", node("Div", x, node("Sqrt", node("Add", mean, constant(1e-6)))), constant(scale))

    def rotated(x):
        first, second = (
            node("Slice", x, *(constant([n], np.int64) for n in (at, at + head // 2, 3)))
            for at in (0, head // 2)
        )
        turned = node("Concat", node("Neg", second), first, axis=3)
        return node("Add", node("Mul", x, cos), node("Mul", turned, sin))

    angles = np.tile(np.arange(tokens)[:, None] * 1e4 ** (-np.arange(head // 2) / (head // 2)), 2)
    cos, sin = constant(np.cos(angles)), constant(np.sin(angles))
    mask = constant(np.triu(np.full((tokens, tokens), -np.inf), 1))
    in_heads, joined = constant([1, tokens, -1, head], np.int64), constant([1, tokens, -1], np.int64)
    state["0.weight"] = chain.floats(16 * width, width)
    x = node("Gather", constant(state["0.weight"]), "x")
    for block in (f"1.{index}" for index in range(blocks)):
        y = norm(x, f"{block}.first_norm")
        projected = (node("Reshape", linear(y, f"{block}.{name}", width, width), in_heads) for name in "qkv")
        q, k, v = (node("Transpose", each, perm=[0, 2, 1, 3]) for each in projected)
        scores = node("MatMul", rotated(q), node("Transpose", rotated(k), perm=[0, 1, 3, 2]))
        shares = node("Softmax", node("Add", node("Mul", scores, constant(head**-0.5)), mask), axis=-1)
        mixed = node("Reshape", node("Transpose", node("MatMul", shares, v), perm=[0, 2, 1, 3]), joined)
        x = node("Add", x, linear(mixed, f"{block}.o", width, width))
        y = norm(x, f"{block}.second_norm")
        gate, up = (linear(y, f"{block}.{name}", width, 3 * width) for name in ("gate", "up"))
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x = node("Add", x, linear(gated, f"{block}.down", 3 * width, width))
    chain.last = linear(norm(x, "2"), "3", width, 16 * width)
    chain.save(folder / "model.onnx")
    _describe_target(folder, state, "Decoder", blocks, width)


def _describe_target(folder, state, *builder):
    """The right weights for one of `pytorch_models`, which also are its template, and how to build it."""
    save_file(state, folder / "ready.safetensors")
    (folder / "target.json").write_text(json.dumps(builder))


def zoo(folder, mix):
    """`mix` gives how many conv nets there are of each range of bytes and of layers."""
    random, models = np.random.default_rng(0), folder / "models"
    models.mkdir()
    for group, (count, sizes, depths) in enumerate(mix):
        for index in range(count):
            size, depth = random.uniform(*sizes), int(random.integers(*depths))
            convs(folder, depth, math.ceil(math.sqrt(size / depth / 36)))
            (folder / "model.onnx").rename(models / f"model_{group}_{index}.onnx")
