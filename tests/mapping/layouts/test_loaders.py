"""The quirks of the frameworks' own loaders."""

import ml_dtypes
import numpy as np
import pytest

import converter
from tests.layers.graphs import Graph, assert_close
from tests.mapping.layouts.frameworks import layers_of, run_layer


@pytest.mark.parametrize(("layout", "dtype"), [("mlx", np.float64), ("keras", ml_dtypes.bfloat16)])
def test_a_type_that_the_loader_rejects_becomes_float32(layout, dtype, tmp_path):
    graph, nn = Graph(2, 3), layers_of(layout)
    graph.gemm("x", "m", 4, 3)
    graph.arrays = {name: array.astype(dtype) for name, array in graph.arrays.items()}
    weight, bias = (array.astype("float32") for array in graph.arrays.values())
    layer = nn.Linear(3, 4) if layout == "mlx" else nn.Dense(4)
    assert_close(run_layer(layout, layer, graph, tmp_path), graph.x @ weight.T + bias)
    assert "as float32" in "".join(graph.plan(layout).notes)


def test_keras_finds_its_layers_among_loose_weights(tmp_path):
    graph, nn = Graph(2, 3), layers_of("keras")
    graph.gemm("x", "block.fc", 4, 3)
    for name in ("scale", "/a/b", "c/d"):
        graph.weight(name, 4)
    converter.convert(graph.bytes(), tmp_path / "m.h5", layout="keras")
    import keras

    model = keras.Sequential([keras.Input([3]), nn.Dense(4, name="block_fc")])
    model.load_weights(tmp_path / "m.h5", by_name=True)
    assert_close(model(graph.x), graph.run())
