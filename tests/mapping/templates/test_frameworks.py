"""Templates of each real framework, and live models that are not run."""

import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import save_file

import converter
from tests.support import ports

ARCFACE = Path(__file__).parents[3] / "examples/arcface/arcface_r50_narrow.onnx"
IMAGES = np.random.default_rng(0).standard_normal((1, 3, 112, 112), dtype=np.float32)


def example(framework):
    return importlib.import_module(f"examples.arcface.arcface_{framework}")


def reference(model, *inputs):
    session = onnxruntime.InferenceSession(model)
    return session.run(None, {declared.name: x for declared, x in zip(session.get_inputs(), inputs)})[0]


def assert_close(actual, expected):
    assert np.abs(np.asarray(actual) - expected).max() <= 1e-5 * np.abs(expected).max()


def embed(framework, model):
    if framework == "pytorch":
        with torch.no_grad():
            return model.eval()(torch.from_numpy(IMAGES))
    images = IMAGES.transpose(0, 2, 3, 1)
    if framework == "keras":
        return model(images)
    model.eval()
    return model(importlib.import_module("mlx.core").array(images) if framework == "mlx" else images)


def save_template(framework, model, path):
    if framework == "pytorch":
        save_file({key: value.numpy() for key, value in model.state_dict().items()}, path)
    elif framework == "mlx":
        model.save_weights(str(path))
    else:
        from flax import nnx

        state = nnx.to_flat_state(nnx.state(model))
        save_file({".".join(map(str, keys)): np.asarray(value[...]) for keys, value in state}, path)


@pytest.mark.parametrize("framework", ["pytorch", "keras", "flax", "mlx"])
def test_arcface_into_a_live_model_that_is_not_run(framework):
    model = example(framework).narrow()
    converter.load_into(model, ARCFACE, config="arcface-r50", proof=False)
    assert_close(embed(framework, model), reference(ARCFACE, IMAGES))


@pytest.mark.parametrize(
    ("framework", "suffix"),
    [("pytorch", "safetensors"), ("flax", "safetensors"), ("mlx", "safetensors"), ("mlx", "npz")],
)
def test_arcface_from_a_template(framework, suffix, tmp_path):
    model, template, ported = example(framework).narrow(), tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    save_template(framework, model, template)
    with pytest.raises(converter.MatchError, match="no certain place"):
        converter.convert(ARCFACE, ported, like=template)
    converter.convert(ARCFACE, ported, like=template, config="arcface-r50", layout=framework)
    assert_close(embed(framework, example(framework).load(model, str(ported))), reference(ARCFACE, IMAGES))


@pytest.mark.parametrize("template", ["untrained.weights.h5", "untrained.keras"])
def test_arcface_to_a_native_keras_file(template, tmp_path):

    model = example("keras").narrow()
    (model.save if template.endswith(".keras") else model.save_weights)(tmp_path / template)
    options = {"like": tmp_path / template, "config": "arcface-r50", "layout": "keras"}
    converter.convert(ARCFACE, tmp_path / "ported.weights.h5", **options)
    model.load_weights(tmp_path / "ported.weights.h5")
    assert_close(embed("keras", model), reference(ARCFACE, IMAGES))


def test_arcface_from_a_linen_template(tmp_path):
    import jax
    from flax.traverse_util import flatten_dict

    model, images = example("flax_linen").narrow(), IMAGES.transpose(0, 2, 3, 1)
    shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), images), sep=".")
    save_file({key: np.zeros(x.shape, x.dtype) for key, x in shapes.items()}, tmp_path / "a.safetensors")
    options = {"like": tmp_path / "a.safetensors", "config": "arcface-r50", "layout": "linen"}
    converter.convert(ARCFACE, tmp_path / "b.safetensors", **options)
    variables = example("flax_linen").load(model, str(tmp_path / "b.safetensors"))
    assert_close(model.apply(variables, images), reference(ARCFACE, IMAGES))


def into_keras(port, model, live=False, **options):
    x = port.x.numpy()
    x = np.moveaxis(x, 1, -1) if x.ndim == 4 else x
    model(x)
    if live:
        converter.load_into(model, port.path, proof=False, **options)
    else:
        template, ported = port.folder / "like.weights.h5", port.folder / "out.weights.h5"
        model.save_weights(template)
        converter.convert(port.path, ported, like=template, force=True, **options)
        model.load_weights(ported)
    actual = np.asarray(model(x))
    assert_close(np.moveaxis(actual, -1, 1) if actual.ndim == 4 else actual, port.expected.numpy())


@pytest.mark.parametrize("live", [False, True])
def test_keras_spells_dots_as_underscores(port, live):
    import keras

    source = ports.Net(lambda m, x: m.head(m.blocks(x)), blocks=ports.chain("1", "0"), head=ports.chain("fc"))
    layers = [keras.layers.Dense(6, "tanh", name=name) for name in ("blocks_1", "blocks_0", "head_fc")]
    into_keras(port.export(source, ports.VECTORS), keras.Sequential(layers), live)


def test_the_names_that_keras_makes_up_are_no_evidence(port):
    import keras

    model = keras.Sequential([keras.layers.Dense(6, "tanh") for _ in range(2)])
    with pytest.raises(converter.MatchError, match="no certain place"):
        into_keras(port.export(ports.chain("dense_1", "dense"), ports.VECTORS), model)
    into_keras(port, model, config={"layers": {"Gemm#1": "dense_1"}})


@pytest.mark.parametrize("live", [False, True])
def test_a_keras_separable_conv_and_a_flattened_map(port, live):
    import keras

    convs = torch.nn.Conv2d(3, 6, 3, groups=3, bias=False), torch.nn.Conv2d(6, 4, 1)
    port.export(torch.nn.Sequential(*convs, torch.nn.Flatten(), torch.nn.Linear(144, 2)), ports.IMAGES, True)
    layers = (
        keras.layers.SeparableConv2D(4, 3, depth_multiplier=2),
        keras.layers.Flatten(),
        keras.layers.Dense(2),
    )
    into_keras(port, keras.Sequential(layers), live)


def both_ways():
    return ports.Net(lambda m, x: m.rnn(x)[0], rnn=torch.nn.LSTM(6, 5, batch_first=True, bidirectional=True))


@pytest.mark.parametrize("live", [False, True])
def test_a_bidirectional_lstm_into_keras(port, live):
    import keras

    layer = keras.layers.Bidirectional(keras.layers.LSTM(5, return_sequences=True))
    into_keras(port.export(both_ways(), ports.TOKENS), keras.Sequential([layer]), live)


def test_keras_attention_has_an_axis_for_the_heads(port):
    import keras

    def compute(m, x):
        parts = (layer(x).unflatten(2, (2, 3)).transpose(1, 2) for layer in (m.query, m.key, m.value))
        return m.out(torch.nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))

    source = ports.Net(compute, **{name: ports.square() for name in ("query", "key", "value", "out")})
    tokens = keras.Input((5, 6))
    model = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 3, name="mix")(tokens, tokens))
    names = {"query": "query_dense", "key": "key_dense", "value": "value_dense", "out": "output_dense"}
    into_keras(port.export(source, ports.TOKENS), model, config={"layers": names})


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell"])
def test_a_bidirectional_lstm_into_flax(port, cell):
    from flax import nnx

    model = nnx.Bidirectional(*(nnx.RNN(getattr(nnx, cell)(6, 5, rngs=nnx.Rngs(0))) for _ in range(2)))
    converter.load_into(model, port.export(both_ways(), ports.TOKENS).path, proof=False)
    assert_close(model(port.x.numpy()), port.expected.numpy())


def test_two_directions_in_layers_of_their_own_need_the_config(port):
    import mlx.core as mx
    from mlx import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bwd, self.fwd = nn.LSTM(6, 5), nn.LSTM(6, 5)

        def __call__(self, x):
            return mx.concatenate([self.fwd(x)[0], self.bwd(x[:, ::-1])[0][:, ::-1]], axis=-1)

    path, model = port.export(both_ways(), ports.TOKENS).path, Model()
    with pytest.raises(converter.MatchError):
        converter.load_into(model, path, proof=False)
    converter.load_into(model, path, config={"layers": {"LSTM#0.backward": "bwd"}}, proof=False)
    assert_close(model(mx.array(port.x.numpy())), port.expected.numpy())


def test_a_config_written_for_a_live_keras_model_fills_it_and_its_file(port):
    import keras

    def build():
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(6, "tanh")])

    config = converter.match(port.export(ports.chain("a"), ports.VECTORS).path, build(), proof=False).config
    into_keras(port, build(), live=True, config=config)
    into_keras(port, build(), config=config)
