"""Norms as TensorFlow and JAX write them out, and as onnxruntime fuses them."""

import numpy as np
import pytest

import converter
from converter.errors import ConversionError
from tests.layers.graphs import (
    Graph,
    arrays,
    assert_close,
    export,
    load_into_torch,
    plan,
    randomised,
    session,
)

torch = pytest.importorskip("torch")
nn = torch.nn
EPSILON = np.float32(1e-3)


def moments(g, x, axes):
    mean = g.node("ReduceMean", x, axes=axes)
    centred = g.node("Sub", x, mean)
    return mean, g.node("ReduceMean", g.node("Mul", centred, centred), axes=axes)


def tensorflow_norm(g, x, mean, variance, *shape):
    inverse = g.node("Reciprocal", g.node("Sqrt", g.node("Add", variance, EPSILON)))
    scale = g.node("Mul", inverse, g.weight("m/gamma:0", *shape))
    shift = g.node("Sub", g.weight("m/beta:0", *shape), g.node("Mul", mean, scale))
    return g.node("Add", g.node("Mul", x, scale), shift)


def tensorflow_group_norm(g):
    x = g.node("Reshape", "x", [2, 4, 5, 2, 3])
    g.node("Reshape", tensorflow_norm(g, x, *moments(g, x, [1, 2, 4]), 1, 1, 1, 2, 3), [2, 4, 5, 6])


def keras_2_layer_norm(g):
    """It runs as a batch norm in training mode, which tf2onnx writes out."""
    x = g.node("Reshape", "x", [1, 40, 6, 1])
    mean, variance = moments(g, x, [0, 2, 3])
    y = g.node("Div", g.node("Sub", x, mean), g.node("Sqrt", g.node("Add", variance, EPSILON)))
    y = g.node("Mul", g.node("Reshape", y, [2, 4, 5, 6]), g.weight("m/gamma:0", 6))
    g.node("Add", y, g.weight("m/beta:0", 6))


def jax_layer_norm(g):
    mean, squares = (g.node("ReduceMean", x, axes=[-1]) for x in ("x", g.node("Mul", "x", "x")))
    variance = g.node("Max", np.float32(0), g.node("Sub", squares, g.node("Mul", mean, mean)))
    inverse = g.node("Pow", g.node("Add", variance, EPSILON), np.float32(-0.5))
    y = g.node("Mul", g.node("Sub", "x", mean), g.node("Mul", inverse, g.weight("m.scale", 1, 1, 1, 6)))
    g.node("Add", y, g.weight("m.bias", 1, 1, 1, 6))


def layer_norm_after_a_reshape(g):
    x = g.node("Reshape", g.node("Reshape", "x", [40, 6]), [20, 2, 6])
    g.node("Reshape", tensorflow_norm(g, x, *moments(g, x, [2]), 6), [2, 4, 5, 6])


FORMS = {
    "reshaped": (layer_norm_after_a_reshape, "layer_norm"),
    "layer": (lambda g: tensorflow_norm(g, "x", *moments(g, "x", [3]), 6), "layer_norm"),
    "instance": (lambda g: tensorflow_norm(g, "x", *moments(g, "x", [1, 2]), 6), "instance_norm"),
    "group": (tensorflow_group_norm, "group_norm"),
    "keras 2": (keras_2_layer_norm, "layer_norm"),
    "jax": (jax_layer_norm, "layer_norm"),
}


@pytest.mark.parametrize("form", FORMS)
def test_channels_last_norms(form):
    graph, (build, kind) = Graph(2, 4, 5, 6), FORMS[form]
    build(graph)
    (layer,) = graph.layers()
    assert (layer.name, layer.kind, layer.attributes["epsilon"]) == ("m", kind, 1e-3)
    module = (
        nn.LayerNorm(6, 1e-3)
        if kind == "layer_norm"
        else nn.GroupNorm(layer.attributes.get("groups", 6), 6, 1e-3)
    )
    load_into_torch(nn.ModuleDict({"m": module}), graph.plan())
    axis = -1 if kind == "layer_norm" else 1
    found = module(torch.from_numpy(graph.x).movedim(-1, axis)).movedim(axis, -1)
    assert_close(found.detach(), graph.run())


@pytest.mark.parametrize("steps", [("Sub", "Div", "Mul", "Add"), ("Sub", "Mul", "Add"), ("Mul", "Add")])
def test_a_frozen_batch_norm(steps):
    graph = Graph(2, 3, 3, 3)
    y = graph.node("MaxPool", "x", kernel_shape=[1, 1])
    for step in steps:
        y = graph.node(step, y, graph.weight(f"{step}_1", 3, 1, 1))
    (layer,) = graph.layers()
    module = load_into_torch(nn.ModuleDict({layer.name: nn.BatchNorm2d(3)}), graph.plan())
    assert_close(module[layer.name](torch.from_numpy(graph.x)).detach(), graph.run())


def test_group_normalization_with_one_scale_for_each_group():
    graph = Graph(2, 6, 3, opset=18)
    graph.node(
        "GroupNormalization", "x", graph.weight("m.weight", 2), graph.weight("m.bias", 2), num_groups=2
    )
    module = load_into_torch(nn.ModuleDict({"m": nn.GroupNorm(2, 6)}), graph.plan())
    assert_close(module["m"](torch.from_numpy(graph.x)).detach(), graph.run())


class Fusable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up, self.down = nn.Conv1d(3, 3, 1), nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm, self.scaled, self.head = nn.LayerNorm(8), nn.Linear(8, 8, bias=False), nn.Linear(24, 8)
        self.rms = nn.Module()
        self.rms.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        x = self.conv(x).relu()
        x = self.norm(x + self.down(nn.functional.gelu(self.up(x))))
        x = self.rms.weight * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return self.head(self.scaled(x).flatten(1)).relu()


@pytest.mark.parametrize("opset", [14, 17])
def test_onnxruntimes_fusions(opset, tmp_path):
    module, path = randomised(Fusable()), tmp_path / "fused.onnx"
    session(export(module, torch.zeros(2, 3, 8), opset_version=opset), optimise_into=path)
    assert {"FusedConv", "FusedGemm", "SimplifiedLayerNormalization"} <= set(converter.load(path).op_counts)
    found = arrays(plan(path))
    assert found.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        assert_close(found[name], tensor.numpy(), 0)


def test_weights_reordered_for_one_cpu_are_refused(tmp_path):
    graph = Graph(1, 16, 4, 4)
    graph.conv("x", "m", 16, 16, 3, 3)
    session(graph.bytes(), tmp_path / "blocked.onnx", "ALL")
    if "com.microsoft.nchwc" not in converter.load(tmp_path / "blocked.onnx").domains:
        pytest.skip("onnxruntime does not reorder weights for this CPU")
    with pytest.raises(ConversionError, match="NCHWc"):
        plan(tmp_path / "blocked.onnx")


def test_a_group_norm_with_very_many_groups():
    module = randomised(nn.Sequential(nn.GroupNorm(1030, 2060)))
    graph = Graph(1, 2060, 3)
    neutral = np.ones(1030, "float32"), np.zeros(1030, "float32")
    grouped = graph.node("InstanceNormalization", graph.node("Reshape", "x", [1, 1030, -1]), *neutral)
    scaled = graph.node(
        "Mul", graph.node("Reshape", grouped, [1, 2060, 3]), graph.weight("0.weight", 2060, 1)
    )
    graph.node("Add", scaled, graph.weight("0.bias", 2060, 1))
    load_into_torch(module, graph.plan())
    assert_close(module(torch.from_numpy(graph.x)).detach(), graph.run())
