"""Weights are parameters and get gradients. Masks, indices and statistics are not."""

import numpy as np
import pytest
import torch

from tests.generation.generated import LAYOUTS, call, generated, outputs, to_framework
from tests.generation.graphs import Graph, assert_close, truth

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
IDS = np.array([[1, 5, 2, 7], [3, 3, 0, 6]])


def language_model(rng):
    """Its table is also its head. The sizes of its parameters are all different."""
    g = Graph()
    table = g.constant(rng.normal(size=(8, 6)), "tokens.weight")
    x = g.Add(
        g.Gather(table, g.input("ids", ["batch", 4], "int64")), g.constant(rng.normal(size=(4, 6)), "places")
    )
    statistics = rng.normal(size=4), rng.uniform(1, 2, 4)
    x = g.BatchNormalization(x, rng.normal(size=4), rng.normal(size=4), *statistics)
    x = g.Gather(g.Mul(x, g.constant(np.float32(1.2345678), "gain.weight")), rng.integers(6, size=70), axis=2)
    x = g.MatMul(x, rng.normal(size=(70, 6)) / 8)
    scores = g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), np.triu(np.full((4, 4), -1e9), 1))
    return g.model(g.MatMul(g.MatMul(g.Softmax(scores), x), g.Transpose(table)))


def gradients(layout, model, arrays):
    def loss(model):
        return (call(layout, model, arrays)[0] ** 2).mean()

    if layout == "pytorch":
        loss(model).backward()
        return [parameter.grad for parameter in model.parameters()]
    if layout == "mlx":
        from mlx import nn, utils

        return [value for _, value in utils.tree_flatten(nn.value_and_grad(model, loss)(model)[1])]
    import jax

    if layout == "flax":
        from flax import nnx

        return jax.tree.leaves(nnx.jit(nnx.grad(loss))(model))
    fixed, own = (
        [each.value for each in kind] for kind in (model.non_trainable_variables, model.trainable_variables)
    )
    given = to_framework("flax", arrays[0])
    return jax.grad(lambda values: (model.stateless_call(values, fixed, given)[0] ** 2).mean())(own)


@every_layout
def test_exactly_the_weights_get_gradients(layout, rng, tmp_path):
    model = language_model(rng)
    loaded = generated(model, tmp_path, layout)[1]["load"]()
    assert_close(outputs(layout, loaded, [IDS]), truth(model, [IDS]))
    found = [np.asarray(each) for each in gradients(layout, loaded, [IDS])]
    assert sorted(each.size for each in found) == [1, 4, 4, 24, 48, 420]
    assert all(each.any() for each in found)


def test_keras_fits_it(rng, tmp_path):
    loaded = generated(language_model(rng), tmp_path, "keras", proof=False)[1]["load"]()
    loaded.compile("adam", "mse")
    before = np.array(loaded.bn.moving_mean)
    losses = loaded.fit(IDS, np.zeros((2, 4, 8)), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and not np.allclose(loaded.bn.moving_mean, before)


def test_a_table_that_the_exporter_stored_again_as_the_head_is_one_parameter(rng, tmp_path):
    g, table = Graph(), rng.normal(size=(8, 6))
    x = g.Tanh(g.Gather(table, g.input("ids", [1, 4], "int64")))
    result, _ = generated(g.model(g.MatMul(x, table.T), g.MatMul(x, table.T + 1e-3)), tmp_path, "pytorch")
    assert len(result.plan.entries) == 2


def test_the_statistics_of_an_input_are_no_parameters(rng, tmp_path):
    g = Graph()
    x = g.Div(g.Sub(g.input("x", [1, 6]), rng.normal(size=6)), rng.uniform(1, 2, 6))
    loaded = generated(g.model(g.MatMul(x, rng.normal(size=(6, 2)))), tmp_path, "pytorch")[1]["load"]()
    assert [parameter.numel() for parameter in loaded.parameters()] == [12]


def layers_in_a_row(rng, shared):
    g = Graph()
    x = g.input("x", [1, 5])
    for at in range(4):
        if not (shared and at):
            weights = [g.constant(rng.normal(size=shape) / 3) for shape in ((5, 7), (7,), (7, 5), (5,))]
        x = g.Add(x, g.Gemm(g.Relu(g.Gemm(x, *weights[:2])), *weights[2:]))
    return g.model(x)


@every_layout
@pytest.mark.parametrize("shared", [False, True])
def test_a_block_that_is_called_again_is_one_block(layout, shared, rng, tmp_path):
    result, _ = generated(layers_in_a_row(rng, shared), tmp_path, layout)
    assert len(result.plan.entries) == (4 if shared else 16)
    assert ("for _ in range(4):" in result.source) == shared


def test_parameters_that_the_exporter_merged_as_equal_are_parted(rng, tmp_path):
    g = Graph()
    x, ones, zeros = g.input("x", [1, 5]), g.constant(np.ones(5)), g.constant(np.zeros(5))
    for _ in range(2):
        x = g.LayerNormalization(g.Sin(x), ones, zeros)
    assert len(list(generated(g.model(x), tmp_path, "pytorch")[1]["load"]().parameters())) == 4


def test_a_half_precision_file_gives_a_float32_model(rng, tmp_path):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", [1, 4], "float16"), rng.normal(size=(4, 3)).astype("f2")))
    loaded = generated(model, tmp_path, "pytorch")[1]["load"]()
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32}
    assert loaded(torch.ones(2, 4)).dtype == torch.float32


@every_layout
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_asks_for_another_type(layout, dtype, rng, tmp_path):
    result, module = generated(layers_in_a_row(rng, False), tmp_path, layout, dtype=dtype)
    assert result.proved and result.plan.nbytes <= 4 * 82 * (4 if layout == "keras" else 2)
    assert str(call(layout, module["load"](), [np.ones((1, 5), "f4")])[0].dtype).endswith(dtype)


@every_layout
def test_build_gives_an_untrained_model_that_runs(layout, rng, tmp_path):
    _, module = generated(layers_in_a_row(rng, False), tmp_path, layout, proof=False)
    built, loaded = (
        outputs(layout, module[name](), [np.ones((3, 5), "f4")])[0] for name in ("build", "load")
    )
    assert built.shape == loaded.shape and np.isfinite(built).all() and not np.allclose(built, loaded)
