"""ArcFace with its numbered weights, and other models, into each real framework with no config."""

import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file, save_file

import converter
from tests.zoo import ARCHITECTURES
from tests.zoo.export import export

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
def test_arcface_into_a_live_model(framework):
    model = example(framework).narrow()
    converter.load_into(model, ARCFACE)
    assert_close(embed(framework, model), reference(ARCFACE, IMAGES))


@pytest.mark.parametrize(
    ("framework", "suffix"),
    [("pytorch", "safetensors"), ("flax", "safetensors"), ("mlx", "safetensors"), ("mlx", "npz")],
)
def test_arcface_from_a_template(framework, suffix, tmp_path):
    model, template, ported = example(framework).narrow(), tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    save_template(framework, model, template)
    assert converter.convert(ARCFACE, ported, like=template).plan.layout == framework
    assert_close(embed(framework, example(framework).load(model, str(ported))), reference(ARCFACE, IMAGES))


@pytest.mark.parametrize("template", ["untrained.weights.h5", "untrained.keras"])
@pytest.mark.parametrize("named", [True, False])
def test_arcface_to_a_native_keras_file(template, named, tmp_path):
    import keras

    model = example("keras").narrow()
    if not named:
        model = keras.models.clone_model(
            model, clone_function=lambda layer: type(layer).from_config(layer.get_config() | {"name": None})
        )
    (model.save if template.endswith(".keras") else model.save_weights)(tmp_path / template)
    converter.convert(ARCFACE, tmp_path / "ported.weights.h5", like=tmp_path / template)
    model.load_weights(tmp_path / "ported.weights.h5")
    assert_close(embed("keras", model), reference(ARCFACE, IMAGES))


def test_arcface_from_a_linen_template(tmp_path):
    import jax
    from flax.traverse_util import flatten_dict

    model, images = example("flax_linen").narrow(), IMAGES.transpose(0, 2, 3, 1)
    shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), images), sep=".")
    save_file({key: np.zeros(x.shape, x.dtype) for key, x in shapes.items()}, tmp_path / "a.safetensors")
    converter.convert(ARCFACE, tmp_path / "b.safetensors", like=tmp_path / "a.safetensors")
    variables = example("flax_linen").load(model, str(tmp_path / "b.safetensors"))
    assert_close(model.apply(variables, images), reference(ARCFACE, IMAGES))


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(12, 3, batch_first=True)
        self.recurrent = torch.nn.LSTM(12, 5, batch_first=True, bidirectional=True)
        torch.nn.init.normal_(self.attention.in_proj_bias)

    def forward(self, x):
        return self.recurrent(self.attention(x, x, x, need_weights=False)[0])[0]


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    torch.manual_seed(0)
    path, x = tmp_path_factory.mktemp("attention") / "model.onnx", torch.randn(1, 6, 12)
    torch.onnx.export(Attention().eval(), (x,), path, dynamo=False)
    return path, x.numpy(), reference(path, x.numpy())


@pytest.mark.parametrize("live", [True, False])
def test_attention_and_a_bidirectional_lstm_into_keras(attention, live, tmp_path):
    import keras

    path, x, expected = attention
    tokens = keras.Input((6, 12))
    mixed = keras.layers.MultiHeadAttention(3, 4)(tokens, tokens)
    model = keras.Model(
        tokens, keras.layers.Bidirectional(keras.layers.LSTM(5, return_sequences=True))(mixed)
    )
    if live:
        converter.load_into(model, path)
    else:
        model.save_weights(tmp_path / "a.weights.h5")
        converter.convert(path, tmp_path / "b.weights.h5", like=tmp_path / "a.weights.h5")
        model.load_weights(tmp_path / "b.weights.h5")
    assert_close(model(x), expected)


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell"])
def test_attention_and_a_bidirectional_lstm_into_flax(attention, cell):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            cells = [getattr(nnx, cell)(12, 5, rngs=rngs) for _ in range(2)]
            self.both = nnx.Bidirectional(*map(nnx.RNN, cells))
            self.mix = nnx.MultiHeadAttention(3, 12, decode=False, rngs=rngs)

        def __call__(self, x):
            return self.both(self.mix(x))

    path, x, expected = attention
    model = Model(nnx.Rngs(0))
    converter.load_into(model, path)
    assert_close(model(x), expected)


def test_attention_and_a_bidirectional_lstm_into_mlx(attention):
    import mlx.core as mx
    from mlx import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bwd, self.fwd = nn.LSTM(12, 5), nn.LSTM(12, 5)
            self.mix = nn.MultiHeadAttention(12, 3, bias=True)

        def __call__(self, x):
            x = self.mix(x, x, x)
            return mx.concatenate([self.fwd(x)[0], self.bwd(x[:, ::-1])[0][:, ::-1]], axis=-1)

    path, x, expected = attention
    model = Model()
    converter.load_into(model, path)
    assert_close(model(mx.array(x)), expected)


def test_a_template_gives_its_types(tmp_path):
    state = ARCHITECTURES["plain_cnn"].target().half().state_dict()
    state = {key: (value.float() if "running" in key else value).numpy() for key, value in state.items()}
    save_file(state, tmp_path / "a.safetensors")
    model = export("plain_cnn", "torchscript", True, tmp_path)
    converter.convert(model, tmp_path / "b.safetensors", like=tmp_path / "a.safetensors")
    ported = load_file(tmp_path / "b.safetensors")
    assert {key: (x.dtype, x.shape) for key, x in ported.items()} == {
        k: (x.dtype, x.shape) for k, x in state.items()
    }


@pytest.mark.parametrize("stripped", [False, True])
def test_minilm_into_transformers(stripped, tmp_path):
    import onnx
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig, BertModel

    from tests.zoo.export import strip_names

    original = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        config, truth = (
            AutoConfig.from_pretrained(original),
            load_file(hf_hub_download(original, "model.safetensors")),
        )
    except OSError as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    if stripped:
        proto = onnx.load(path)
        strip_names(proto)
        onnx.save(proto, path := tmp_path / "stripped.onnx")
    model = BertModel(config, add_pooling_layer=False)
    converter.load_into(model, path)
    assert all(np.array_equal(value.numpy(), truth[key]) for key, value in model.state_dict().items())
    assert stripped or converter.verify(path, model)


def test_a_keras_model_that_pads_for_itself_and_has_a_separable_conv(tmp_path):
    """The ONNX model leaves the image's size open, so the explicit padding shows only in a run."""
    import keras

    torch.manual_seed(0)
    conv = torch.nn.Conv2d
    source = torch.nn.Sequential(
        conv(3, 4, 3, 2, 1), conv(4, 8, 3, 1, 1, groups=4, bias=False), conv(8, 5, 1)
    )
    path, images = tmp_path / "model.onnx", IMAGES[..., :9, :12]
    sizes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    torch.onnx.export(source, (torch.from_numpy(images),), path, dynamo=False, **sizes)

    def build(padding):
        return keras.Sequential(
            [
                keras.Input((None, None, 3)),
                keras.layers.ZeroPadding2D(padding),
                keras.layers.Conv2D(4, 3, strides=2),
                keras.layers.SeparableConv2D(5, 3, padding="same", depth_multiplier=2),
            ]
        )

    converter.load_into(model := build(1), path)
    assert_close(np.moveaxis(model(np.moveaxis(images, 1, -1)), -1, 1), reference(path, images))
    assert converter.verify(path, model)
    with pytest.raises(converter.MatchError, match="padding is"):
        converter.load_into(build(((0, 1), (0, 1))), path)
