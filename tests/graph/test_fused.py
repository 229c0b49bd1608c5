"""Each of onnxruntime's fusions gives the same as standard operations."""

import numpy as np
import pytest

from converter.errors import ConversionError
from tests.graph.running import Fed, after, assert_rewritten, before, fed, graph_of, noise, one_op
from tests.layers.graphs import arrays, assert_close, plan

X, TOKENS = fed(2, 3, 8), Fed(np.int32([[1, 4, 2], [0, 3, 3]]))
MASK = Fed(np.int32([[1, 1, 0], [1, 1, 1]]))
IMAGE, KERNEL = fed(1, 2, 5, 5), noise(3, 2, 2, 2)
QKV = X, noise(8, 24), noise(24)
ANGLES = noise(12, 4) * 4
TABLES = np.cos(ANGLES), np.sin(ANGLES)
HALF_TABLES = [table[:, :2].copy() for table in TABLES]
POSITIONS = Fed(np.int64([[0, 5, 2], [7, 8, 9]]))
EXPERTS = fed(5, 8), fed(5, 4), noise(4, 6, 8), noise(4, 6), noise(4, 8, 6), noise(4, 8)


def grouped(new, past, ends, *more, packed=False, **attributes):
    """Four heads of 16 that share two keys."""
    parts = [fed(len(ends), new, width) for width in (64, 32, 32)]
    cache = [fed(len(ends), 2, past, 16) for _ in "kv"]
    lengths = Fed(np.int32(ends) - 1), Fed(np.int32(max(ends)))
    inputs = [fed(len(ends), new, 128), None, None] if packed else parts
    return one_op(
        "GroupQueryAttention",
        *inputs,
        *cache,
        *lengths,
        *more,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


WIDE = [np.tile(table, 2) for table in TABLES]
CASES = {
    "conv": one_op("FusedConv", IMAGE, KERNEL, noise(3), activation="Relu"),
    "conv and sum": one_op("FusedConv", IMAGE, KERNEL, noise(3), fed(1, 3, 4, 4), activation="Tanh"),
    "conv and clip": one_op("FusedConv", IMAGE, KERNEL, activation="Clip", activation_params=[0.0, 0.3]),
    "conv and hard sigmoid": one_op(
        "FusedConv", IMAGE, KERNEL, activation="HardSigmoid", activation_params=[0.4, 0.3]
    ),
    "gemm": one_op(
        "FusedGemm",
        fed(2, 8),
        noise(3, 8),
        noise(3),
        transB=1,
        alpha=0.5,
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    "matmul": one_op("FusedMatMul", X, noise(5, 8), transB=1, alpha=0.25),
    "matmul of two inputs": one_op("FusedMatMul", X, fed(2, 3, 4), transA=1, alpha=2.0),
    "matmul with a moved batch": one_op(
        "FusedMatMul", fed(3, 2, 8), fed(5, 2, 8), transBatchA=1, transBatchB=1, transB=1
    ),
    "old matmul": one_op("TransposeMatMul", X, noise(5, 8), transB=1),
    "gelu": one_op("Gelu", X),
    "bias gelu": one_op("BiasGelu", X, noise(8)),
    "fast gelu": one_op("FastGelu", X, noise(8), opset=21),
    "quick gelu": one_op("QuickGelu", X),
    "skip norm": one_op(
        "SkipLayerNormalization", X, fed(2, 3, 8), noise(8), noise(8), noise(8), outputs=["y", "", "", "sum"]
    ),
    "skip rms norm": one_op(
        "SkipSimplifiedLayerNormalization", X, fed(2, 3, 8), noise(8), noise(8), epsilon=0.1
    ),
    "rms norm": one_op("SimplifiedLayerNormalization", X, noise(8), domain="", epsilon=0.1),
    "embeddings": one_op(
        "EmbedLayerNormalization",
        TOKENS,
        MASK,
        noise(5, 8),
        noise(4, 8),
        noise(2, 8),
        noise(8),
        noise(8),
        MASK,
        outputs=3,
    ),
    "embeddings at positions": one_op(
        "EmbedLayerNormalization",
        TOKENS,
        None,
        noise(5, 8),
        noise(6, 8),
        None,
        noise(8),
        noise(8),
        None,
        TOKENS,
        outputs=2,
    ),
    "attention": one_op("Attention", *QKV, num_heads=2),
    "attention with a mask": one_op("Attention", *QKV, MASK, None, fed(1, 2, 3, 3), num_heads=2, scale=0.3),
    "attention with a square mask": one_op(
        "Attention", *QKV, Fed(np.tri(3, dtype="int32")[None].repeat(2, 0)), num_heads=2
    ),
    "attention with ends": one_op("Attention", *QKV, Fed(np.int32([2, 3])), num_heads=2),
    "attention with starts": one_op("Attention", *QKV, Fed(np.int32([3, 2, 1, 0])), num_heads=2),
    "attention with a past": one_op(
        "Attention", *QKV, None, fed(2, 2, 2, 5, 4), num_heads=2, unidirectional=1, outputs=2
    ),
    "attention with wider values": one_op("Attention", *QKV, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    "heads": one_op("MultiHeadAttention", X, fed(2, 3, 8), fed(2, 3, 4), noise(20), MASK, num_heads=2),
    "heads with a past": one_op(
        "MultiHeadAttention",
        X,
        X,
        X,
        noise(24),
        None,
        fed(2, 2, 3, 5),
        fed(2, 2, 2, 4),
        fed(2, 2, 2, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    "heads on cached keys": one_op(
        "MultiHeadAttention", X, fed(2, 2, 5, 4), fed(2, 2, 5, 4), noise(24), num_heads=2
    ),
    "rotary": one_op("RotaryEmbedding", fed(2, 3, 16), POSITIONS, *TABLES),
    "rotary from an offset": one_op(
        "RotaryEmbedding", fed(2, 2, 3, 8), Fed(np.int64([4])), *TABLES, interleaved=1
    ),
    "rotary in part": one_op(
        "RotaryEmbedding", fed(2, 3, 16), POSITIONS, *HALF_TABLES, num_heads=2, rotary_embedding_dim=4
    ),
    "grouped prompt": grouped(4, 0, [4, 4]),
    "grouped step": grouped(1, 4, [5, 3], *WIDE, do_rotary=1),
    "grouped step in a long buffer": grouped(1, 9, [5, 3], packed=True),
    "grouped second prompt": grouped(3, 2, [5], *WIDE, do_rotary=1, rotary_interleaved=1, softcap=0.5),
    "grouped window": grouped(6, 0, [6], local_window_size=2),
    "grouped sinks": grouped(3, 0, [3], None, None, None, fed(1, 4, 3, 3), noise(4)),
    **{
        f"experts with {name}": one_op("MoE", *EXPERTS, k=2, activation_type=name)
        for name in ("relu", "gelu", "silu")
    },
    "gated experts": one_op(
        "MoE",
        *EXPERTS[:4],
        noise(4, 8, 3),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
        swiglu_limit=0.5,
        activation_alpha=1.7,
        activation_beta=1.0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_outputs(name):
    assert_rewritten(*CASES[name])


def test_a_rare_attention_keeps_its_operator_but_not_its_weights():
    mask = Fed(np.int32([[1, 1, 0], [1, 1, 1]]))
    model, _ = one_op("Attention", *QKV, mask, num_heads=2, past_present_share_buffer=0, do_rotary=1)
    (kept,) = (op for op in graph_of(model).ops if op.domain)
    assert not any(value.constant for value in kept.inputs)
    assert_close(arrays(plan(model))["node.weight"], QKV[1].T, 0)


# onnxruntime has no kernels for these on a CPU, so each is compared with its plain twin.


@pytest.mark.parametrize("op_type", ["NhwcConv", "NhwcFusedConv"])
def test_channels_last_convs(op_type):
    bias = noise(3)
    (expected,) = before(*one_op("Conv", IMAGE, KERNEL, bias, domain=""))
    weight = KERNEL.transpose(0, 2, 3, 1) if op_type == "NhwcConv" else KERNEL
    model, feed = one_op(op_type, Fed(IMAGE.array.transpose(0, 2, 3, 1)), weight, bias)
    assert_rewritten(model, feed, [expected.transpose(0, 2, 3, 1)])
    assert_close(arrays(plan(model))["node.weight"], KERNEL, 0)
    assert_close(arrays(plan(model, "flax"))["node.kernel"], KERNEL.transpose(2, 3, 1, 0), 0)


def test_packed_attention():
    (padded,) = before(*one_op("Attention", *QKV, MASK, num_heads=2))
    real = MASK.array == 1
    offsets, starts = Fed(np.int32([[0, 1, 3], [4, 5, 2]])), Fed(np.int32([0, 2, 5]))
    model, feed = one_op("PackedAttention", Fed(X.array[real]), *QKV[1:], offsets, starts, num_heads=2)
    assert_rewritten(model, feed, [padded[real]])
    assert_close(arrays(plan(model))["node.weight"], QKV[1].T, 0)


def test_padding_is_removed_and_restored():
    real = MASK.array == 1
    tokens, offsets = X.array[real], np.int32([[0, 1, 3], [4, 5, 2]])
    removal = one_op("RemovePadding", X, Fed(np.int32([2, 3])), outputs=4)
    assert_rewritten(*removal, [tokens, offsets, np.int32([0, 2, 5]), np.int32([3])])
    assert_rewritten(*one_op("RestorePadding", Fed(tokens), Fed(offsets)), [X.array * real[..., None]])


def test_group_norm_with_a_skip():
    data, skip, bias, weights = noise(2, 3, 3, 4), noise(2, 4), noise(4), (noise(4), noise(4))
    total = data + skip[:, None, None] + bias
    twin = one_op(
        "GroupNormalization", Fed(total.transpose(0, 3, 1, 2)), *weights, num_groups=2, domain="", opset=21
    )
    plain = before(*twin)[0].transpose(0, 2, 3, 1)
    case = one_op("SkipGroupNorm", Fed(data), *weights, Fed(skip), bias, groups=2, activation=1, outputs=2)
    assert_rewritten(*case, [plain / (1 + np.exp(-plain)), total])


def test_split_gelu():
    bias = noise(8)
    data, gate = np.split(X.array + bias, 2, -1)
    assert_rewritten(*one_op("BiasSplitGelu", X, bias), [data * before(*one_op("Gelu", Fed(gate)))[0]])


def test_a_layout_refuses_stacked_experts():
    model, feed = CASES["experts with relu"]
    assert after(model, feed)
    with pytest.raises(ConversionError, match=r"\(MoE\): 'in2' is a weight of an operator"):
        plan(model)
