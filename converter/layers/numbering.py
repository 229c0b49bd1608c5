"""Keeps the positions in stored configs, such as `linear#2`, pointing at the same layers.

A layer that version 0.1 did not find is late: it is numbered and named after all those that it did.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from converter.graph import FloatGraph
from converter.layers.use import LayerUse

_FIRST_NODES = frozenset(
    """
    Conv FusedConv ConvTranspose QLinearConv ConvInteger Gemm FusedGemm MatMul FusedMatMul GemmFastGelu Einsum
    Attention QAttention QLinearMatMul QGemm MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat
    MatMulNBits Gather GatherBlockQuantized EmbedLayerNormalization QEmbedLayerNormalization PRelu LSTM GRU
    RNN DynamicQuantizeLSTM BatchNormalization InstanceNormalization LayerNormalization RMSNormalization
    SkipLayerNormalization SimplifiedLayerNormalization SkipSimplifiedLayerNormalization GroupNormalization
    GroupNorm SkipGroupNorm Sqrt Pow Sub Mul QLinearMul
    """.split()  # noqa: SIM905
)
_FLOAT_PRODUCTS = ("Gemm", "FusedGemm", "MatMul", "FusedMatMul", "GemmFastGelu")


def is_late(use: LayerUse) -> bool:
    main = use.ops[0]
    has_codes_first = (
        use.layer.kind == "linear" and use.input is main.input(1) and use.layer.op_type not in _FLOAT_PRODUCTS
    )
    return (
        use.is_late
        or has_codes_first
        or use.layer.op_type not in _FIRST_NODES
        or bool(use.late_roles - _added_roles(use))
    )


def in_numbering_order(uses: Iterable[LayerUse]) -> list[LayerUse]:
    return sorted(uses, key=is_late)


def leaves_named_weights_alone(use: LayerUse, named: Container[str], graph: FloatGraph) -> bool:
    """A config that names a weight which used to be outside any layer still means just that weight.

    A bias that came late is given up for it. Returns false if the whole layer must be.
    """
    tensors = use.layer.tensors
    roles = {role for role, entry in tensors.items() if any(source in named for source in entry.sources)}
    if is_late(use):
        # Codes that have a float form only in their layer would leave as they are.
        return not roles or any(
            tensors[role].sources[0] in graph.rearranged and tensors[role].sources[0] not in graph.dequantized
            for role in roles
        )
    if roles & use.late_roles:
        del tensors["bias"], use.aliases["bias"]
        use.late_roles.clear()
        use.ops.pop()
        use.output = use.ops[-1].output
    return True


def _added_roles(use: LayerUse) -> set[str]:
    """Those without which the layer was found all the same."""
    return {"bias"} if len(use.ops) > 1 and use.layer.kind != "batch_norm" else set()
