"""Build a stand-in for InsightFace's ArcFace ONNX files: their graph and names, with random weights.

python scripts/make_arcface.py                         the narrow model in examples/arcface
python scripts/make_arcface.py --full -o r50.onnx      the size of w600k_r50.onnx, 174 MB
python scripts/make_arcface.py --full --depth 100 -o r100.onnx
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

DEPTHS = {50: (3, 4, 14, 3), 100: (3, 13, 30, 3)}
NARROW = {"width": 4, "embedding": 32}
EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "arcface" / "arcface_r50_narrow.onnx"

SLOPES = (0.05, 0.45)
PRELU_POWER = 0.54  # the share of the mean square that passes a PRelu with those slopes
RESIDUAL_POWER = 0.15  # what a block adds to its shortcut


class Value(NamedTuple):
    name: str
    channels: int
    power: float  # the expected mean square, by which the next layer scales its weights


class GraphBuilder:
    """Adds layers and numbers their values as PyTorch's TorchScript exporter does.

    The exporter counts the input and the state dict, then each traced value. What it makes afterwards
    comes last: three numbers for each conv with a folded batch norm, then one for each PRelu's slopes.
    """

    def __init__(self, blocks: int, stages: int, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

        convs, prelus = 1 + 2 * blocks + stages, 1 + blocks
        norms = convs + blocks + 2
        first_traced = 1 + convs + 5 * norms + prelus + 2
        first_folded = first_traced + convs + norms + 2 * prelus + blocks + 2
        self.traced = map(str, itertools.count(first_traced))
        self.folded = map(str, itertools.count(first_folded))
        self.slopes = map(str, itertools.count(first_folded + 3 * convs))

    def node(
        self, op: str, inputs: list[Value], weights: dict[str, np.ndarray], output: str, **attributes: object
    ) -> str:
        self.weights += [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()]
        reads = [value.name for value in inputs] + list(weights)
        self.nodes.append(helper.make_node(op, reads, [output], f"{op}_{len(self.nodes)}", **attributes))
        return output

    def kernel(self, shape: tuple[int, ...], gain: float) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * math.sqrt(gain / math.prod(shape[1:]))

    def offsets(self, channels: int) -> np.ndarray:
        return self.random.normal(0, 0.1, channels)

    def conv(self, x: Value, channels: int, size: int, stride: int = 1, power: float = 1.0) -> Value:
        next(self.traced), next(self.traced)  # the conv and its batch norm, before folding
        output, weight, bias = itertools.islice(self.folded, 3)
        weights = {
            weight: self.kernel((channels, x.channels, size, size), power / x.power),
            bias: self.offsets(channels),
        }
        geometry = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
        self.node("Conv", [x], weights, output, dilations=[1, 1], group=1, **geometry)
        return Value(output, channels, power)

    def batch_norm(self, x: Value, name: str) -> Value:
        weights = {
            f"{name}.weight": self.random.uniform(0.7, 1.2, x.channels),
            f"{name}.bias": self.offsets(x.channels),
            f"{name}.running_mean": self.offsets(x.channels),
            f"{name}.running_var": self.random.uniform(0.6, 1.5, x.channels) * x.power,
        }
        output = self.node("BatchNormalization", [x], weights, next(self.traced), epsilon=1e-5, momentum=0.9)
        return Value(output, x.channels, 1.0)

    def prelu(self, x: Value) -> Value:
        next(self.traced)  # the Unsqueeze of the slopes, before folding
        weights = {next(self.slopes): self.random.uniform(*SLOPES, (x.channels, 1, 1))}
        return Value(self.node("PRelu", [x], weights, next(self.traced)), x.channels, x.power * PRELU_POWER)

    def block(self, x: Value, name: str, channels: int, stride: int) -> Value:
        y = self.prelu(self.conv(self.batch_norm(x, f"{name}.bn1"), channels, 3))
        y = self.conv(y, channels, 3, stride, RESIDUAL_POWER)
        if stride > 1:
            x = self.conv(x, channels, 1, stride, 0.5)
        return Value(self.node("Add", [y, x], {}, next(self.traced)), channels, x.power + y.power)

    def head(self, x: Value, pixels: int, embedding: int) -> Value:
        x = self.batch_norm(x, "bn2")
        x = Value(self.node("Flatten", [x], {}, next(self.traced), axis=1), x.channels * pixels, x.power)
        # Some CPU backends add the 25,088 products one by one, for a float32 error of 6e-6 of the sum.
        # A small sum beside a large bias keeps that error well below the tolerance of a port.
        weights = {
            "fc.weight": self.kernel((embedding, x.channels), 0.15),
            "fc.bias": self.random.normal(0, 0.9, embedding),
        }
        output = self.node("Gemm", [x], weights, next(self.traced), alpha=1.0, beta=1.0, transB=1)
        return self.batch_norm(Value(output, embedding, x.power), "features")


def build(
    depths: tuple[int, ...] = DEPTHS[50],
    width: int = 64,
    embedding: int = 512,
    size: int = 112,
    seed: int = 0,
) -> onnx.ModelProto:
    """An IResNet with `depths` blocks per stage and `width` channels in the first, for square images."""
    builder = GraphBuilder(sum(depths), len(depths), seed)
    image = Value("input.1", 3, 1.0)
    x = builder.prelu(builder.conv(image, width, 3))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            x = builder.block(x, f"layer{stage + 1}.{index}", width << stage, 1 if index else 2)
    side = math.ceil(size / 2 ** len(depths))
    x = builder.head(x, side * side, embedding)

    graph = helper.make_graph(
        builder.nodes,
        "arcface-stand-in",
        [helper.make_tensor_value_info(image.name, onnx.TensorProto.FLOAT, ["None", 3, size, size])],
        [helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, [1, embedding])],
        # As in an export: the weights that kept their names, then the numbered ones in ascending order.
        sorted(builder.weights, key=lambda weight: int(weight.name) if weight.name.isdigit() else 0),
    )
    opsets = [helper.make_opsetid("", 11)]
    return helper.make_model(graph, ir_version=6, opset_imports=opsets, producer_name="weightport")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, help="the file to write (default: the narrow example)")
    parser.add_argument("--full", action="store_true", help="layers as wide as the real model's")
    parser.add_argument("--depth", type=int, choices=DEPTHS, default=50, help="ResNet-50 or ResNet-100")
    args = parser.parse_args()
    if args.output is None and (args.full or args.depth != 50):
        parser.error("--full and --depth 100 need --output")

    output = args.output or EXAMPLE
    onnx.save(build(DEPTHS[args.depth], **({} if args.full else NARROW)), output)
    print(f"{output}: {output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
