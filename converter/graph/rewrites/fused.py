"""onnxruntime's fusions of convs, products, norms and activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from converter.graph.dims import known
from converter.graph.values import ABSENT, Op, Value
from converter.graph.writing import INT32, OpWriter, Results, Rewrite

_PARAMETERS = {
    "HardSigmoid": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
}
_SKIP_EPSILON = 1e-12


def without(op: Op, *prefixes: str) -> dict[str, Any]:
    """The attributes whose names do not start so."""
    return {name: value for name, value in op.attributes.items() if not name.startswith(prefixes)}


def silu(write: OpWriter, data: Value, alpha: float = 1.0) -> Value:
    return write("Mul", data, write("Sigmoid", data if alpha == 1 else write("Mul", data, float(alpha))))


def channels_last(write: OpWriter, data: Value, rank: int, inner: Callable[[Value], Value]) -> Value:
    """Applies `inner`, which wants the channels first, to data that has them last."""
    result = inner(write("Transpose", data, perm=(0, rank - 1, *range(1, rank - 1))))
    return write("Transpose", result, perm=(0, *range(2, rank), 1))


def _activated(write: OpWriter, op: Op, data: Value) -> Value:
    stated = op.attributes
    if not (name := stated.get("activation")):
        return data
    listed: Sequence[float] = stated.get("activation_params", ())
    if name == "Clip":
        return write("Clip", data, *map(float, listed))
    settings = dict(zip(_PARAMETERS[name], listed))
    settings |= {
        key: stated[f"activation_{key}"] for key in _PARAMETERS[name] if f"activation_{key}" in stated
    }
    return write(name, data, **settings)


def _conv(write: OpWriter, op: Op) -> Results:
    result = write("Conv", *op.inputs[:3], **without(op, "activation"))
    return _activated(write, op, write.plus(result, op.input(3)))


def _nhwc_conv(write: OpWriter, op: Op) -> Results:
    weight, rank = op.input(1), len(known(op.input(1)))
    # The CUDA operator has its weight's channels last too. The fused one is the CPU's, and has not.
    if op.type == "NhwcConv":
        weight = write("Transpose", weight, perm=(0, rank - 1, *range(1, rank - 1)))
    stated = without(op, "activation")
    result = channels_last(
        write, op.input(0), rank, lambda x: write("Conv", x, weight, op.input(2), **stated)
    )
    return _activated(write, op, write.plus(result, op.input(3)))


def _nhwc_pool(write: OpWriter, op: Op) -> Results:
    rank = len(op.attributes["kernel_shape"]) + 2
    return channels_last(write, op.input(0), rank, lambda data: write("MaxPool", data, **op.attributes))


def _gemm(write: OpWriter, op: Op) -> Results:
    return _activated(write, op, write("Gemm", *op.inputs, **without(op, "activation")))


def _matmul(write: OpWriter, op: Op) -> Results:
    stated, operands = op.attributes, []
    for value, side in zip(op.inputs, "AB", strict=True):
        if stated.get(f"transBatch{side}"):
            rank = len(known(value))
            order = [*range(1, rank - 1), *([rank - 1, 0] if stated.get(f"trans{side}") else [0, rank - 1])]
            operands.append(write("Transpose", value, perm=tuple(order)))
        elif not stated.get(f"trans{side}") or value.rank == 1:
            operands.append(value)
        elif value.rank is None:
            operands.append(write("Einsum", value, equation="...ij->...ji"))
        else:
            order = [*range(value.rank - 2), value.rank - 1, value.rank - 2]
            operands.append(write("Transpose", value, perm=tuple(order)))
    alpha = float(stated.get("alpha", 1))
    weights = [side for side, value in enumerate(op.inputs) if value.constant]
    if alpha != 1 and weights:
        operands[weights[-1]] = write("Mul", operands[weights[-1]], alpha)
    product = write("MatMul", *operands)
    return _activated(write, op, product if alpha == 1 or weights else write("Mul", product, alpha))


def _gelu(write: OpWriter, op: Op) -> Results:
    stated = {"approximate": "tanh"} if op.type == "FastGelu" else {}
    return write("Gelu", write.plus(op.input(0), op.input(1)), **stated)


def _gemm_gelu(write: OpWriter, op: Op) -> Results:
    return write("Gelu", write.plus(write("MatMul", *op.inputs[:2]), op.input(2)), approximate="tanh")


def _split_gelu(write: OpWriter, op: Op) -> Results:
    data, gate = write.several(2, "Split", write.plus(*op.inputs), axis=-1)
    return write("Mul", data, write("Gelu", gate))


def _skip_sum(write: OpWriter, data: Value, skip: Value, bias: Value) -> Value:
    """The bias belongs to the summand that comes straight from a product."""
    if bias and _lacks_bias(skip) and not _lacks_bias(data):
        return write("Add", data, write("Add", skip, bias))
    return write.plus(write.plus(data, bias), skip)


def _lacks_bias(value: Value) -> bool:
    product = value.made_by("MatMul", "Gemm")
    # The operation that is being rewritten is still among the readers.
    return product is not None and not product.input(2) and value.sole_reader() is not None


def _skip_norm(write: OpWriter, op: Op) -> Results:
    is_rms = op.type == "SkipSimplifiedLayerNormalization"
    weights, bias = (op.inputs[2:3], op.input(3)) if is_rms else (op.inputs[2:4], op.input(4))
    total = _skip_sum(write, op.input(0), op.input(1), bias)
    epsilon = op.attributes.get("epsilon", _SKIP_EPSILON)
    result = write("RMSNormalization" if is_rms else "LayerNormalization", total, *weights, epsilon=epsilon)
    return result, ABSENT, ABSENT, total


def embed_and_norm(write: OpWriter, op: Op, weights: Sequence[Value], positions: Value) -> Results:
    """`weights` are BERT's word, position and segment tables, and the scale and the bias of its norm."""
    tokens, segments, mask = op.input(0), op.input(1), op.input(7)
    positions = positions or write.count(write.length(tokens, 1))
    total = write("Add", write("Gather", weights[0], tokens), write("Gather", weights[1], positions))
    if weights[2] and segments:
        total = write("Add", total, write("Gather", weights[2], segments))
    result = write(
        "LayerNormalization", total, *weights[3:], epsilon=op.attributes.get("epsilon", _SKIP_EPSILON)
    )
    if not write.needs(1):
        return result, ABSENT, total
    lengths = write("ReduceSum", mask or write("Sub", tokens, tokens), axes=(1,), keepdims=0)
    return result, write("Cast", lengths, to=INT32), total


def _group_norm(write: OpWriter, op: Op) -> Results:
    stated, is_last = op.attributes, op.attributes.get("channels_last", 1)
    total, skip, bias = op.input(0), op.input(3), op.input(4)
    if skip and len(known(skip)) == 2:
        skip = write("Unsqueeze", skip, axes=(1, 2) if is_last else (2, 3))
    if bias and not is_last:
        bias = write("Reshape", bias, [-1, 1, 1])
    total = write.plus(write.plus(total, bias), skip)

    def normalised(data: Value) -> Value:
        settings = {"num_groups": stated["groups"], "epsilon": stated.get("epsilon", 1e-5)}
        return write("GroupNormalization", data, *op.inputs[1:3], **settings)

    result = channels_last(write, total, 4, normalised) if is_last else normalised(total)
    return silu(write, result) if stated.get("activation") else result, total


def _standard(write: OpWriter, op: Op) -> Results:
    return write(op.type, *op.inputs, **op.attributes)


REWRITES: dict[str, Rewrite] = {
    "FusedConv": _conv,
    **dict.fromkeys(["NhwcConv", "NhwcFusedConv"], _nhwc_conv),
    "NhwcMaxPool": _nhwc_pool,
    "FusedGemm": _gemm,
    **dict.fromkeys(["FusedMatMul", "TransposeMatMul", "FusedMatMulActivation"], _matmul),
    **dict.fromkeys(["Gelu", "BiasGelu", "FastGelu"], _gelu),
    "GemmFastGelu": _gemm_gelu,
    "BiasSplitGelu": _split_gelu,
    "QuickGelu": lambda write, op: silu(write, op.input(0), op.attributes.get("alpha", 1.702)),
    "BiasAdd": lambda write, op: _skip_sum(write, op.input(0), op.input(2), op.input(1)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_norm),
    "EmbedLayerNormalization": lambda write, op: embed_and_norm(write, op, op.inputs[2:7], op.input(8)),
    **dict.fromkeys(["GroupNorm", "SkipGroupNorm"], _group_norm),
    "TorchEmbedding": lambda write, op: write("Gather", *op.inputs[:2]),
    **dict.fromkeys(["Trilu", "GatherND"], _standard),
}
