"""The features come from onnxruntime, and are flattened as a channels-last model would flatten them."""

import numpy as np
import pytest
from onnx import helper

from converter.errors import ConfigError, ConversionError
from tests.layers.graphs import Graph, arrays, assert_close, export, plan, randomised, run

OPEN = ["n", 2, "h", "w"]


def feature_map(declared=None):
    graph = Graph(2, 2, 5, 6, declared=declared)
    return graph, graph.node("Relu", graph.conv("x", "conv", 3, 2, 2, 2))


def value_of(graph, name):
    model = graph.proto()
    model.graph.output[0].name = name
    return run(model.SerializeToString(), graph.x)


def channels_last(graph, name):
    return np.moveaxis(value_of(graph, name), 1, -1).reshape(2, -1)


def check(graph, features, **options):
    weights = arrays(graph.plan("mlx", **options))
    assert_close(features @ weights["fc.weight"].T + weights["fc.bias"], graph.run())
    assert_close(arrays(graph.plan(**options))["fc.weight"], graph.arrays["fc.weight"], 0)


def batch_size(graph, x):
    return graph.node("Gather", graph.node("Shape", x), [0])


def computed_features(graph, x):
    return graph.node("ReduceProd", graph.node("Slice", graph.node("Shape", x), [1], [4]))


FLATTENINGS = {
    "flatten": lambda g, x: g.node("Flatten", x),
    "negative axis": lambda g, x: g.node("Flatten", x, axis=-3),
    "static": lambda g, x: g.node("Reshape", x, [2, 60]),
    "copied batch": lambda g, x: g.node("Reshape", x, [0, -1]),
    "open batch": lambda g, x: g.node("Reshape", x, [-1, 60]),
    "computed batch": lambda g, x: g.node("Reshape", x, g.node("Concat", batch_size(g, x), [-1], axis=0)),
    "computed features": lambda g, x: g.node(
        "Reshape", x, g.node("Concat", [-1], computed_features(g, x), axis=0)
    ),
    "two steps": lambda g, x: g.node("Flatten", g.node("Reshape", x, [0, 3, -1])),
    "via 1x1": lambda g, x: g.node("Flatten", g.node("Reshape", x, [2, 60, 1, 1])),
    "squeezed": lambda g, x: g.node("Squeeze", g.node("Reshape", x, [2, 1, 60]), [1]),
    "dropout": lambda g, x: g.node("Dropout", g.node("Flatten", g.node("Identity", x))),
}


@pytest.mark.parametrize("declared", [None, OPEN])
@pytest.mark.parametrize("flattening", FLATTENINGS)
def test_flattenings(flattening, declared):
    graph, x = feature_map(declared)
    graph.gemm(FLATTENINGS[flattening](graph, x), "fc", 4, 60)
    check(graph, channels_last(graph, x))


def test_concatenated_branches():
    graph, x = feature_map()
    y = graph.conv(x, "other", 5, 3, 3, 3)
    plain = graph.node("ReduceMean", x, axes=[2, 3], keepdims=0)
    graph.gemm(
        graph.node("Concat", graph.node("Flatten", x), plain, graph.node("Flatten", y), axis=1), "fc", 4, 93
    )
    check(graph, np.hstack([channels_last(graph, x), value_of(graph, plain), channels_last(graph, y)]))


def test_layers_between_the_flatten_and_the_gemm():
    graph, x = feature_map()
    y = graph.batch_norm(graph.node("Flatten", x), "bn", 60)
    y = graph.node("LayerNormalization", y, graph.weight("ln.weight", 60), graph.weight("ln.bias", 60))
    graph.gemm(graph.node("PRelu", y, graph.weight("act.weight", 60)), "fc", 4, 60)
    w = arrays(graph.plan("mlx"))
    y = (channels_last(graph, x) - w["bn.running_mean"]) / np.sqrt(w["bn.running_var"] + 1e-5)
    y = y * w["bn.weight"] + w["bn.bias"]
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5) * w["ln.weight"] + w[
        "ln.bias"
    ]
    check(graph, np.where(y < 0, y * w["act.weight"], y))


def test_a_linear_layer_over_the_channels_keeps_the_map():
    graph, x = feature_map()
    y = graph.node("MatMul", graph.node("Transpose", x, perm=[0, 2, 3, 1]), graph.weight("mix.weight", 3, 2))
    y = graph.node("Transpose", y, perm=[0, 3, 1, 2])
    graph.gemm(graph.node("Flatten", y), "fc", 4, 40)
    check(graph, channels_last(graph, y))


def test_a_graph_that_is_channels_last_already():
    graph, x = feature_map(OPEN)
    graph.gemm(graph.node("Reshape", graph.node("Transpose", x, perm=[0, 2, 3, 1]), [-1, 60]), "fc", 4, 60)
    check(graph, channels_last(graph, x))
    assert "move the channels last" in "".join(graph.plan().notes)


def test_pooled_features_need_no_reordering():
    graph, x = feature_map(OPEN)
    pooled = graph.node("GlobalAveragePool", x)
    graph.gemm(graph.node("Flatten", pooled), "fc", 4, 3)
    check(graph, channels_last(graph, pooled))


def test_a_flattened_input_image_is_a_map_too():
    graph = Graph(2, 3, 4, 5)
    graph.gemm(graph.node("Flatten", "x"), "fc", 4, 60)
    check(graph, np.moveaxis(graph.x, 1, -1).reshape(2, -1))


def test_an_input_image_may_have_its_channels_last_already():
    graph = Graph(2, 5, 6, 2)
    graph.gemm(graph.node("Flatten", "x"), "fc", 4, 60)
    check(graph, graph.x.reshape(2, -1))


def test_a_map_flattened_row_by_row_is_pointed_out():
    graph, x = feature_map()
    rows = graph.node("Reshape", graph.node("Transpose", x, perm=[0, 3, 1, 2]), [2, 5, 12])
    graph.node("MatMul", rows, graph.weight("fc.weight", 12, 4))
    assert "flatten in the same order" in "".join(graph.plan("mlx").notes)


def residual(graph, x):
    return graph.node("Add", flat := graph.node("Flatten", x), graph.gemm(flat, "inner", 60, 60))


UNKNOWABLE = {
    "unknown op": lambda g, x: g.node("Flatten", g.node("Mystery", x, domain="custom")),
    "unknown op that flattens": lambda g, x: g.node("Mystery", x, domain="custom"),
    "unknown shape": lambda g, x: g.node("Reshape", x, g.node("Mystery", "x", domain="custom")),
    "sliced": lambda g, x: g.node("Slice", g.node("Flatten", x), [-1], [-99], [1], [-1]),
    "loose scale": lambda g, x: g.node("Mul", g.node("Flatten", x), g.weight("scale", 60)),
    "residual": residual,
}


@pytest.mark.parametrize("case", UNKNOWABLE)
def test_stops_and_names_the_key(case):
    graph, x = feature_map()
    graph.gemm(UNKNOWABLE[case](graph, x), "fc", 4, 60)
    with pytest.raises(ConversionError, match=r"'fc'.*`flatten: \[C, H, W\]`"):
        graph.plan("keras")
    assert "fc.weight" in graph.plan().entries


def test_the_config_supplies_the_shape():
    graph, x = feature_map()
    graph.gemm(graph.node("Flatten", graph.node("Identity", x)), "fc", 4, 60)
    features, expected = channels_last(graph, x), graph.run()
    graph.nodes[2] = helper.make_node("Mystery", [x], graph.nodes[2].output, domain="custom")

    def weight(flatten):
        return arrays(graph.plan("mlx", config={"layers": {"fc": {"flatten": flatten}}}))["fc.weight"]

    assert_close(features @ weight([3, 4, 5]).T + graph.arrays["fc.bias"], expected)
    assert_close(weight(False), graph.arrays["fc.weight"], 0)
    with pytest.raises(ConfigError, match="reads 60 features"):
        weight([3, 4, 4])


@pytest.mark.parametrize("exporter", ["static", "dynamic", "dynamo"])
def test_a_pytorch_export_with_norms_on_both_sides_of_the_flatten(exporter):
    torch = pytest.importorskip("torch")
    nn, x = torch.nn, torch.from_numpy(Graph(2, 2, 5, 6).x)
    body = nn.Sequential(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.MaxPool2d(3))
    module = randomised(nn.Sequential(body, nn.Flatten(), nn.LayerNorm(24), nn.Linear(24, 3)))
    options = {
        "static": {"opset_version": 11},
        "dynamic": {"opset_version": 14, "input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}},
        "dynamo": {"dynamo": True, "dynamic_shapes": [{0: "batch"}]},
    }
    w = {
        k: torch.from_numpy(a) for k, a in arrays(plan(export(module, x, **options[exporter]), "mlx")).items()
    }
    y = nn.functional.layer_norm(body(x).movedim(1, -1).flatten(1), [24], w["2.weight"], w["2.bias"])
    assert_close((y @ w["3.weight"].T + w["3.bias"]).detach(), module(x).detach().numpy())
