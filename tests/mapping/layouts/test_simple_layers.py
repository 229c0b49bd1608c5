import numpy as np
import pytest

from converter.errors import ConversionError
from tests.layers.graphs import Graph, assert_close
from tests.mapping.layouts.frameworks import LAYOUTS, layers_of, rngs, run_layer, run_on_map

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def pick(layout, *makers):
    """One maker for each of LAYOUTS."""
    return makers[LAYOUTS.index(layout)](layers_of(layout))


def linear(layout, inputs, outputs):
    return pick(
        layout,
        lambda nn: nn.Linear(inputs, outputs),
        lambda nn: nn.Dense(outputs),
        lambda nn: nn.Linear(inputs, outputs, rngs=rngs()),
        lambda nn: nn.Dense(outputs),
        lambda nn: nn.Linear(inputs, outputs),
    )


@pytest.mark.parametrize(("transposed", "bias"), [(0, [5]), (1, [1, 5]), (0, [1]), (1, [])])
def test_square_gemm(layout, transposed, bias, tmp_path):
    graph = Graph(3, 5)
    weights = graph.weight("m.weight", 5, 5), graph.weight("m.bias", *bias)
    graph.node("Gemm", "x", *weights, alpha=0.7, beta=-1.5, transB=transposed)
    assert_close(run_layer(layout, linear(layout, 5, 5), graph, tmp_path), graph.run())


def test_matmul_and_add(layout, tmp_path):
    graph = Graph(2, 3, 5)
    graph.node(
        "Add", graph.weight("m.bias", 4), graph.node("MatMul", "x", graph.weight("onnx::MatMul_7", 5, 4))
    )
    assert_close(run_layer(layout, linear(layout, 5, 4), graph, tmp_path), graph.run())


def test_batch_norm_with_the_default_epsilon(layout, tmp_path):
    graph = Graph(2, 6, 3, 4)
    graph.batch_norm("x", "m", 6, variance=[1e-6, 1e-4, 1e-3, 0.01, 1, 50], epsilon=2e-5)
    layer = pick(
        layout,
        lambda nn: nn.BatchNorm2d(6),
        lambda nn: nn.BatchNormalization(),
        lambda nn: nn.BatchNorm(6, rngs=rngs()),
        lambda nn: nn.BatchNorm(use_running_average=True),
        lambda nn: nn.BatchNorm(6),
    )
    epsilon = 1e-3 if layout == "keras" else 1e-5
    assert_close(run_on_map(layout, layer, graph, tmp_path, batchnorm_epsilon=epsilon), graph.run())


def test_layer_norm(layout, tmp_path):
    graph = Graph(2, 3, 6)
    graph.node("LayerNormalization", "x", graph.weight("m.weight", 6), graph.weight("m.bias", 6))
    layer = pick(
        layout,
        lambda nn: nn.LayerNorm(6),
        lambda nn: nn.LayerNormalization(epsilon=1e-5),
        lambda nn: nn.LayerNorm(6, epsilon=1e-5, rngs=rngs()),
        lambda nn: nn.LayerNorm(1e-5),
        lambda nn: nn.LayerNorm(6),
    )
    assert_close(run_layer(layout, layer, graph, tmp_path), graph.run())


def test_rms_norm(layout, tmp_path):
    graph = Graph(2, 3, 6, opset=23)
    graph.node("RMSNormalization", "x", graph.weight("m.weight", 6))
    layer = pick(
        layout,
        lambda nn: nn.RMSNorm(6, 1e-5),
        lambda nn: nn.RMSNormalization(epsilon=1e-5),
        lambda nn: nn.RMSNorm(6, epsilon=1e-5, rngs=rngs()),
        lambda nn: nn.RMSNorm(1e-5),
        lambda nn: nn.RMSNorm(6),
    )
    assert_close(run_layer(layout, layer, graph, tmp_path), graph.run())


def test_instance_norm(layout, tmp_path):
    graph = Graph(2, 6, 3, 4)
    graph.node("InstanceNormalization", "x", graph.weight("m.weight", 6), graph.weight("m.bias", 6))
    layer = pick(
        layout,
        lambda nn: nn.InstanceNorm2d(6, affine=True),
        lambda nn: nn.GroupNormalization(-1, epsilon=1e-5),
        lambda nn: nn.InstanceNorm(6, epsilon=1e-5, rngs=rngs()),
        lambda nn: nn.InstanceNorm(1e-5),
        lambda nn: nn.InstanceNorm(6, affine=True),
    )
    assert_close(run_on_map(layout, layer, graph, tmp_path), graph.run())


def test_group_norm(layout, tmp_path):
    graph = Graph(2, 6, 3, 4, opset=21)
    graph.node(
        "GroupNormalization", "x", graph.weight("m.weight", 6), graph.weight("m.bias", 6), num_groups=2
    )
    layer = pick(
        layout,
        lambda nn: nn.GroupNorm(2, 6),
        lambda nn: nn.GroupNormalization(2, epsilon=1e-5),
        lambda nn: nn.GroupNorm(6, 2, epsilon=1e-5, rngs=rngs()),
        lambda nn: nn.GroupNorm(2, epsilon=1e-5),
        lambda nn: nn.GroupNorm(2, 6, pytorch_compatible=True),
    )
    assert_close(run_on_map(layout, layer, graph, tmp_path), graph.run())
    assert ("pytorch_compatible" in "".join(graph.plan(layout).notes)) == (layout == "mlx")


@pytest.mark.parametrize("slopes", [1, 3])
def test_prelu(layout, slopes, tmp_path):
    graph = Graph(2, 3, 3, 3)
    graph.node("PRelu", "x", graph.weight("m.weight", slopes, 1, 1))
    if "flax" in layout and slopes > 1:
        assert "slope for each channel" in "".join(graph.plan(layout).notes)
        return
    layer = pick(
        layout,
        lambda nn: nn.PReLU(slopes),
        lambda nn: nn.PReLU(shared_axes=[1, 2] if slopes > 1 else [1, 2, 3]),
        lambda nn: nn.PReLU(),
        lambda nn: nn.PReLU(),
        lambda nn: nn.PReLU(slopes),
    )
    assert_close(run_on_map(layout, layer, graph, tmp_path), graph.run())


@pytest.mark.parametrize("shape", [(3, 3, 3), (3,)])
def test_prelu_that_varies_by_position(layout, shape, tmp_path):
    graph = Graph(2, 3, 3, 3)
    graph.node("PRelu", graph.node("MaxPool", "x", kernel_shape=[1, 1]), graph.weight("m.weight", *shape))
    if layout == "keras":
        layer = layers_of(layout).PReLU(shared_axes=[1, 3] if len(shape) == 1 else None)
        assert_close(run_on_map(layout, layer, graph, tmp_path), graph.run())
    else:
        with pytest.raises(ConversionError, match="varies by position"):
            graph.plan(layout)


def test_embedding(layout, tmp_path):
    graph = Graph(2, 3)
    graph.x = np.int32([[0, 4, 2], [1, 1, 3]])
    graph.node("Gather", graph.weight("m.weight", 5, 5), "x")
    layer = pick(
        layout,
        lambda nn: nn.Embedding(5, 5),
        lambda nn: nn.Embedding(5, 5),
        lambda nn: nn.Embed(5, 5, rngs=rngs()),
        lambda nn: nn.Embed(5, 5),
        lambda nn: nn.Embedding(5, 5),
    )
    assert_close(run_layer(layout, layer, graph, tmp_path), graph.run())
