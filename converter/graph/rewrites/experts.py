"""onnxruntime's mixture of experts. Every expert sees every token, and those not chosen count for nothing."""

from __future__ import annotations

from converter.graph.dims import known
from converter.graph.rewrites.fused import silu
from converter.graph.values import Op, Value
from converter.graph.writing import END, OpWriter, Results, Rewrite


def _mixture(write: OpWriter, op: Op) -> Results:
    data, stated = op.input(0), op.attributes
    if stated.get("use_sparse_mixer") or stated.get("swiglu_limit_after_activation"):
        raise ValueError("its routing or its activation is of a rare kind")
    experts, width, _ = op.input(4).weight.tensor.shape
    # Older files give the same bytes the shape [experts, in, out].
    width = stated_width if isinstance(stated_width := known(data)[-1], int) else width

    def product(tokens: Value, at: int, shape: list[int]) -> Value:
        weight = write("Transpose", write("Reshape", op.input(at), [experts, *shape]), perm=(0, 2, 1))
        bias = op.input(at + 1) and write("Unsqueeze", op.input(at + 1), axes=(1,))
        return write.plus(write("MatMul", tokens, weight), bias)

    tokens = write("Reshape", data, [-1, width])
    first, third = (op.input(at) and product(tokens, at, [-1, width]) for at in (2, 6))
    results = product(_activated(write, op, first, third), 4, [width, -1])
    shares = write("Unsqueeze", write("Transpose", _shares(write, op), perm=(1, 0)), axes=(2,))
    total = write("ReduceSum", write("Mul", results, shares), axes=(0,), keepdims=0)
    return write("Reshape", total, write("Shape", data))


def _shares(write: OpWriter, op: Op) -> Value:
    """For each token and expert."""
    every = write("Softmax", op.input(1), axis=-1)
    chosen, indices = write.several(2, "TopK", every, [op.attributes.get("k", 1)])
    if op.attributes.get("normalize_routing_weights"):
        chosen = write("Div", chosen, write("ReduceSum", chosen, axes=(1,)))
    return write("ScatterElements", write("Sub", every, every), indices, chosen, axis=1)


def _activated(write: OpWriter, op: Op, gate: Value, linear: Value) -> Value:
    stated = op.attributes
    kind = stated.get("activation_type", "relu")
    if kind != "swiglu":
        result = {
            "relu": lambda: write("Relu", gate),
            "gelu": lambda: write("Gelu", gate, approximate="tanh"),
            "silu": lambda: silu(write, gate),
            "identity": lambda: gate,
        }[kind]()
        return write("Mul", result, linear) if linear else result
    if stated.get("swiglu_fusion") == 1:
        gate, linear = [write("Slice", gate, [start], [END], [2], [2]) for start in (0, 1)]
    elif not linear:
        gate, linear = write.several(2, "Split", gate, axis=2)
    if (limit := stated.get("swiglu_limit")) is not None:
        gate, linear = write("Min", gate, float(limit)), write("Clip", linear, -float(limit), float(limit))
    shifted = write("Add", linear, float(stated.get("activation_beta", 0)))
    return write("Mul", silu(write, gate, stated.get("activation_alpha", 1.0)), shifted)


REWRITES: dict[str, Rewrite] = {"MoE": _mixture}
