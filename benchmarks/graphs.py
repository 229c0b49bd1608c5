"""Seeded ONNX models. Each function fills a folder with model.onnx, and what its rows need beside it."""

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
    chain, template = Chain(1, 16), {}
    for index in range(count):
        arrays = {f"layers.{index}.weight": chain.floats(16, 16), f"layers.{index}.bias": chain.floats(16)}
        template |= {name: np.zeros_like(array) for name, array in arrays.items()}
        names = list(arrays) if named else [str(2 * index), str(2 * index + 1)]
        chain.then("Gemm", *map(chain.weight, names, arrays.values()), transB=1)
        chain.then("Relu")
    chain.save(folder / "model.onnx")
    save_file(template, folder / "template.safetensors")


def arcface(folder, width):
    """With a PyTorch template, and a copy of the weights in which one value differs."""
    onnx.save(make_arcface.build(width=width, embedding=8 * width), folder / "model.onnx")
    model = WithOnnx(folder / "model.onnx")
    template = {name: np.zeros_like(array) for name, array in state_dict(model).items()}
    save_file(template, folder / "template.safetensors")
    weights = {name: array.copy() for name, array in model.weights()}
    weights["fc.bias"][-1] += 1
    save_file(weights, folder / "changed.safetensors")


def zoo(folder, mix):
    """`mix` gives how many conv nets there are of each range of bytes and of layers."""
    random, models = np.random.default_rng(0), folder / "models"
    models.mkdir()
    for group, (count, sizes, depths) in enumerate(mix):
        for index in range(count):
            size, depth = random.uniform(*sizes), int(random.integers(*depths))
            convs(folder, depth, math.ceil(math.sqrt(size / depth / 36)))
            (folder / "model.onnx").rename(models / f"model_{group}_{index}.onnx")
