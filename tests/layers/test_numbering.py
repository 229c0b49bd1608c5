"""Configs that were written for version 0.1.0 select the same weights, although more layers are found."""

import numpy as np

from tests.graph.running import RUNTIME, codes
from tests.layers.graphs import Graph, arrays, assert_close


def mixed():
    """Version 0.1.0 found only the layers `a`, `b` and `c`."""
    graph = Graph(3)
    graph.x = np.int64([0, 2, 1])
    rows = graph.node("Transpose", graph.node("Gather", graph.constant(codes(4, 3), "coded.weight"), "x"))
    y = graph.node(
        "Add",
        graph.node("DequantizeLinear", rows, np.float32(0.1)),
        graph.node("Gather", graph.weight("a.weight", 4, 3), "x"),
    )
    y = graph.node("TransposeMatMul", y, graph.weight("old.weight", 3, 3), domain=RUNTIME)
    y = graph.gemm(y, "b", 3, 3)
    y = graph.node("MatMul", y, graph.node("Exp", graph.weight("logs", 3, 3)))
    graph.node("MatMul", y, graph.weight("c.weight", 3, 3))
    return graph


def sources(planned):
    return {name: entry.sources[0] for name, entry in planned.entries.items()}


def test_positions_and_counts_hold():
    layers = {"embedding#0": "first", "linear#0": "second", "MatMul#0": "third"}
    found = sources(mixed().plan(config={"expect": {"linear": 2, "Gather": 1}, "layers": layers}))
    assert [found[f"{name}.weight"] for name in layers.values()] == ["a.weight", "b.weight", "c.weight"]


def test_the_new_layers_come_last():
    layers = {"embedding#1": "first", "linear#2": "second", "linear#3": "third"}
    found = sources(mixed().plan(config={"expect": {"linear": 4}, "layers": layers}))
    assert [found[f"{name}.weight"] for name in layers.values()] == ["coded.weight", "old.weight", "logs"]


def test_a_weight_that_was_loose_is_still_selected_alone():
    graph = mixed()
    config = {
        "layers": {"old.weight": {"name": "kept"}, "logs": {"name": "raw"}},
        "rules": [{"from": "kept", "ops": [{"transpose": [1, 0]}]}],
    }
    found = arrays(graph.plan("keras", config=config))
    assert_close(found["kept"], graph.arrays["old.weight"].T, 0)
    assert_close(found["raw"], graph.arrays["logs"], 0)


def test_a_node_that_took_a_bias_still_selects_its_own_layer():
    graph = Graph(1, 2, 4)
    product = graph.node("MatMul", "x", graph.weight("fc.weight", 4, 4))
    weights = [graph.weight(name, 4) for name in ("norm.weight", "norm.bias", "fc.bias")]
    graph.node("SkipLayerNormalization", "x", product, *weights, domain=RUNTIME)
    found = sources(graph.plan(config={"layers": {"n1": "after"}}))
    assert found == {
        "fc.weight": "fc.weight",
        "fc.bias": "fc.bias",
        "after.weight": "norm.weight",
        "after.bias": "norm.bias",
    }


def test_a_packed_bias_goes_to_its_three_layers():
    graph = Graph(1, 2, 4)
    parts = [graph.node("MatMul", "x", graph.weight(f"{name}.weight", 4, 4)) for name in "qkv"]
    graph.node("MultiHeadAttention", *parts, graph.weight("qkv_bias", 12), num_heads=2, domain=RUNTIME)
    found = arrays(graph.plan())
    assert_close(np.concatenate([found[f"{name}.bias"] for name in "qkv"]), graph.arrays["qkv_bias"], 0)
    assert list(graph.plan(config={"layers": {"qkv_bias": "all"}}).entries) == [
        "q.weight",
        "k.weight",
        "v.weight",
        "all",
    ]


def test_a_layer_that_gives_its_bias_back_keeps_its_position():
    graph = Graph(1, 2, 4)
    parts = [graph.node("MatMul", "x", graph.weight(f"{name}.weight", 4, 4)) for name in "qkv"]
    y = graph.node("MultiHeadAttention", *parts, graph.weight("qkv_bias", 12), num_heads=2, domain=RUNTIME)
    graph.node("MatMul", y, graph.weight("out.weight", 4, 4))
    found = sources(graph.plan(config={"layers": {"MatMul#0": "first", "qkv_bias": "all"}}))
    assert found["first.weight"] == "q.weight"


def test_codes_that_a_config_names_keep_their_key_and_become_floats():
    graph = mixed()
    found = arrays(graph.plan(config={"layers": {"coded.weight": "table"}}))
    assert_close(found["table"], graph.arrays["coded.weight"] * 0.1)
