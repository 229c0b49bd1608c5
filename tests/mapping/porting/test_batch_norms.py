import numpy as np
import pytest

from converter.errors import ConfigError
from tests.layers.graphs import Graph, arrays, assert_close, load_into_torch

torch = pytest.importorskip("torch")
nn = torch.nn

VARIANCES = [1e-7, 1e-6, 1e-4, 1e-3, 0.01, 50]
# The input's shape, the ONNX node with its weight's shape, and the PyTorch layer.
LAYERS = {
    "conv": ((2, 4, 5), "Conv", (6, 2, 3), {"group": 2}, lambda **k: nn.Conv1d(4, 6, 3, groups=2, **k)),
    "transposed": (
        (2, 4, 5),
        "ConvTranspose",
        (4, 3, 3),
        {"group": 2},
        lambda **k: nn.ConvTranspose1d(4, 6, 3, groups=2, **k),
    ),
    "linear": ((2, 6), "Gemm", (6, 6), {}, lambda **k: nn.Linear(6, 6, **k)),
}


def model(kind, norm=True):
    shape, op, weight, attributes, _ = LAYERS[kind]
    graph = Graph(*shape)
    y = graph.node(op, "x", graph.weight("0.weight", *weight), graph.weight("0.bias", 6), **attributes)
    if norm:
        graph.batch_norm(y, "1", 6, epsilon=1e-4)
    return graph


def check(graph, *modules, tolerance=1e-5, **options):
    loaded = load_into_torch(nn.Sequential(*modules), graph.plan(**options))
    assert_close(loaded(torch.from_numpy(graph.x)).detach(), graph.run(), tolerance)


@pytest.mark.parametrize("kind", LAYERS)
def test_folding(kind):
    check(model(kind), LAYERS[kind][-1](), fold_batchnorm=True)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_there", [False, True])
def test_a_norm_is_restored_or_kept(kind, bias, is_there):
    config = {"layers": {"0": {"batchnorm": "1", "bias": bias, "batchnorm_epsilon": 0.01}}}
    check(model(kind, is_there), LAYERS[kind][-1](bias=bias), nn.BatchNorm1d(6, 0.01), config=config)


def test_restoring_warns_about_fine_tuning():
    notes = model("conv", False).plan(config={"layers": {"0": {"batchnorm": "1"}}}).notes
    assert "statistics are gone" in "".join(notes)


def test_a_bias_that_matters_is_never_dropped():
    with pytest.raises(ConfigError, match="bias is not all 0s"):
        model("conv", False).plan(config={"layers": {"0": {"bias": False}}})


def test_an_output_that_others_read_is_not_folded():
    graph = model("conv")
    graph.node("Add", "v0", "v1")
    assert "1.running_var" in graph.plan(fold_batchnorm=True).entries


def test_a_norm_over_another_axis_is_not_folded():
    graph = Graph(2, 6, 4)
    graph.batch_norm(graph.node("MatMul", "x", graph.weight("0.weight", 4, 6)), "1", 6)
    assert "1.running_var" in graph.plan(fold_batchnorm=True).entries


def test_a_shared_norm_is_folded_everywhere_or_kept():
    graph = Graph(2, 6, 4)
    y = graph.batch_norm(graph.conv("x", "conv", 6, 6, 1), "norm", 6)
    graph.batch_norm(graph.node("Relu", y), "norm", 6)
    assert "norm.running_var" in graph.plan(fold_batchnorm=True).entries


def test_a_shared_norm_cannot_take_in_a_bias():
    graph = Graph(2, 6, 4)
    y = graph.batch_norm(graph.conv("x", "conv", 6, 6, 1), "norm", 6)
    graph.batch_norm(graph.node("Relu", y), "norm", 6)
    with pytest.raises(ConfigError, match="bias is not all 0s"):
        graph.plan(config={"layers": {"conv": {"bias": False}}})


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-3), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("affine", [True, False])
def test_epsilon_with_small_variances(dtype, tolerance, affine):
    graph = Graph(2, 6)
    graph.batch_norm("x", "n", 6, variance=VARIANCES)
    if not affine:
        graph.arrays["n.weight"][:], graph.arrays["n.bias"][:] = 1, 0
    planned = graph.plan(dtype=dtype, batchnorm_epsilon=1e-3, config={"layers": {"n": {"affine": affine}}})
    found = {name: array.astype("float64") for name, array in arrays(planned).items()}
    gain = found.get("n.weight", 1) / np.sqrt(found["n.running_var"] + 1e-3)
    np.testing.assert_allclose(gain, graph.arrays["n.weight"] / np.sqrt(np.add(VARIANCES, 1e-5)), tolerance)
