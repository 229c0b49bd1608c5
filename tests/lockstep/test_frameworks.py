"""The one search, through each framework's tracer."""

import importlib
import importlib.util
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

import converter
from scripts import make_arcface
from tests.lockstep import frameworks
from tests.lockstep.frameworks import FAULTS, IMAGES, TOKENS, Sequences, assert_close, exported
from tests.support.models import ROOT

FRAMEWORKS = ("pytorch", "keras", "flax", "mlx")


def call(framework, model, images):
    if framework == "pytorch":
        return model.eval()(torch.from_numpy(images))
    images = np.moveaxis(images, 1, -1)
    if framework != "keras":
        model.eval()
    return model(importlib.import_module("mlx.core").array(images) if framework == "mlx" else images)


@pytest.fixture(scope="module")
def small():
    return exported(frameworks.pytorch(), IMAGES)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_planted_difference_is_ported_rightly_or_refused_by_name(framework, fault, small):
    (data, expected), model = small, getattr(frameworks, framework)(fault)
    blamed = {"activation": "'(left|right)'.*applies.*Relu.*tanh", "padding side": r"'stem'.*padding"}
    if fault in blamed:
        with pytest.raises(converter.MatchError, match=f"(?i){blamed[fault]}"):
            converter.load_into(model, data)
    else:
        converter.load_into(model, data)
        assert_close(call(framework, model, IMAGES), expected)


@pytest.mark.parametrize(
    ("framework", "size"), [("pytorch", "r50"), *((name, "narrow") for name in FRAMEWORKS[1:])]
)
def test_arcface_with_no_config(framework, size, tmp_path):
    path = make_arcface.EXAMPLE
    if size == "r50":
        onnx.save(make_arcface.build(), path := tmp_path / "r50.onnx")
    images = np.random.default_rng(0).standard_normal((1, 3, 112, 112), np.float32)
    session = onnxruntime.InferenceSession(path)
    expected = session.run(None, {session.get_inputs()[0].name: images})[0]
    model = getattr(importlib.import_module(f"examples.arcface.arcface_{framework}"), size)()
    assert "Restored 53 folded batch norms" in str(converter.load_into(model, path))
    assert_close(call(framework, model, images), expected)


def test_arcface_into_linen_variables(tmp_path):
    from examples.arcface import arcface_flax_linen as example

    converter.convert(make_arcface.EXAMPLE, tmp_path / "found.safetensors", like=example.narrow())
    converter.convert(
        make_arcface.EXAMPLE, tmp_path / "stated.safetensors", config="arcface-r50", layout="flax-linen"
    )
    found, stated = (load_file(tmp_path / f"{name}.safetensors") for name in ("found", "stated"))
    assert found.keys() == stated.keys()
    for key, array in stated.items():
        np.testing.assert_allclose(found[key], array, rtol=2e-7 * key.endswith("var"), err_msg=key)


def test_keras_on_jax():
    assert frameworks.into_keras() == "jax"


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_keras_on_its_other_backends(backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    command, environment = (
        [sys.executable, "-m", frameworks.__name__],
        os.environ | {"KERAS_BACKEND": backend},
    )
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == backend, done.stderr


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell"])
def test_attention_and_a_bidirectional_lstm_into_flax(cell):
    from flax import nnx

    rngs = nnx.Rngs(0)
    both = nnx.Bidirectional(*(nnx.RNN(getattr(nnx, cell)(12, 5, rngs=rngs)) for _ in range(2)))
    model = nnx.Sequential(
        nnx.Embed(40, 12, rngs=rngs), nnx.MultiHeadAttention(3, 12, decode=False, rngs=rngs), both
    )
    data, expected = exported(Sequences(), TOKENS)
    converter.load_into(model, data)
    assert_close(model(TOKENS), expected)


def test_attention_and_a_bidirectional_lstm_into_mlx():
    import mlx.core as mx
    from mlx import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bwd, self.fwd = nn.LSTM(12, 5), nn.LSTM(12, 5)
            self.mix, self.words = nn.MultiHeadAttention(12, 3, bias=True), nn.Embedding(40, 12)

        def __call__(self, tokens):
            x = self.mix(*[self.words(tokens)] * 3)
            backward = self.bwd(x[:, ::-1])[0][:, ::-1]
            y = mx.zeros((1, 6, 10))
            y[..., :5] = self.fwd(x)[0]
            y[..., 5:] += backward
            return y

    data, expected = exported(Sequences(), TOKENS)
    converter.load_into(model := Model(), data)
    assert_close(model(mx.array(TOKENS)), expected)


def test_layers_that_flax_scans_over():
    import jax
    from flax import nnx

    class Stack(nnx.Module):
        def __init__(self):
            self.kernels, self.biases = (
                nnx.Param(np.zeros((3, 8, 8), "f4")),
                nnx.Param(np.zeros((3, 8), "f4")),
            )

        def __call__(self, x):
            stacked = self.kernels[...], self.biases[...]
            return jax.lax.scan(lambda x, layer: (nnx.tanh(x @ layer[0] + layer[1]), None), x, stacked)[0]

    layers = (layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    data, expected = exported(torch.nn.Sequential(*layers), IMAGES[0, 0])
    converter.load_into(model := Stack(), data)
    assert_close(model(IMAGES[0, 0]), expected)


@pytest.mark.parametrize("framework", ["keras", "flax", "mlx"])
def test_half_precision(framework):
    data, expected = exported(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)), IMAGES[0, 0])
    x = IMAGES[0, 0]
    if framework == "keras":
        from keras import Sequential, layers

        model = Sequential(
            [layers.Dense(8, dtype="bfloat16"), layers.LayerNormalization(epsilon=1e-5, dtype="bfloat16")]
        )
    elif framework == "flax":
        from flax import nnx

        half = {"dtype": "bfloat16", "param_dtype": "bfloat16", "rngs": nnx.Rngs(0)}
        model = nnx.Sequential(nnx.Linear(8, 8, **half), nnx.LayerNorm(8, epsilon=1e-5, **half))
    else:
        import mlx.core as mx
        from mlx import nn

        model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), mx.array(x, mx.float16)
        model.set_dtype(mx.float16)
    match = converter.load_into(model, data)
    assert {entry.tensor.dtype.bits for entry in match.entries.values()} == {16}
    np.testing.assert_allclose(np.asarray(model(x)).astype("f4"), expected, atol=0.05)
