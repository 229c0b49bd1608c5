"""One small network in every framework, with a difference planted on request.

Run as a module, it ports the network into Keras on whichever backend the environment names.
"""

import io
import sys

import numpy as np
import onnx
import onnxruntime
import torch

import converter
from tests.zoo.export import strip_names

FAULTS = ("activation", "padding side", "missing scale", "swapped branches")
IMAGES = np.random.default_rng(1).standard_normal((1, 3, 8, 8), np.float32)


def forward(m, x, fault, ops):
    """`ops` are the framework's pad, relu, tanh and flatten."""
    pad, relu, tanh, flatten = ops
    x = m.norm(m.stem(pad(x, (0, 2) if fault == "padding side" else (1, 1))))
    x = tanh(x) if fault == "activation" else relu(x)
    left, right = (m.right(x), m.left(x))[:: 1 if fault == "swapped branches" else -1]
    x = m.up(tanh(left) + right * (1 if fault == "missing scale" else 0.25))
    return m.head(m.last_norm(flatten(relu(x))))


def pytorch(fault=None):
    nn = torch.nn
    ops = lambda x, sides: nn.functional.pad(x, sides * 2), torch.relu, torch.tanh, nn.Flatten()
    m = type("Net", (nn.Module,), {"forward": lambda m, x: forward(m, x, fault, ops)})()
    m.stem, m.norm = nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4)
    m.left, m.right, m.up = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 2, 2, 2)
    m.last_norm, m.head = nn.LayerNorm(128), nn.Linear(128, 5)
    return m.eval()


def _channels_last(pad, relu, tanh):
    return lambda x, sides: pad(x, [(0, 0), sides, sides, (0, 0)]), relu, tanh, lambda x: x.reshape(-1, 128)


def keras(fault=None):
    import keras
    from keras import layers

    ops = (
        *_channels_last(keras.ops.pad, keras.ops.relu, keras.ops.tanh)[:3],
        lambda x: keras.ops.reshape(x, (-1, 128)),
    )
    m = type("Net", (keras.Model,), {"call": lambda m, x: forward(m, x, fault, ops)})()
    m.stem, m.norm = layers.Conv2D(4, 3, 2, use_bias=False), layers.BatchNormalization()
    m.left, m.right, m.up = layers.Conv2D(4, 1), layers.Conv2D(4, 1), layers.Conv2DTranspose(2, 2, 2)
    m.last_norm, m.head = layers.LayerNormalization(epsilon=1e-5), layers.Dense(5)
    return m


def flax(fault=None):
    import jax.numpy as jnp
    from flax import nnx

    ops, own = _channels_last(jnp.pad, nnx.relu, nnx.tanh), {"rngs": nnx.Rngs(0)}
    m = type("Net", (nnx.Module,), {"__call__": lambda m, x: forward(m, x, fault, ops)})()
    m.stem, m.norm = (
        nnx.Conv(3, 4, (3, 3), 2, padding="VALID", use_bias=False, **own),
        nnx.BatchNorm(4, **own),
    )
    m.left, m.right = nnx.Conv(4, 4, (1, 1), **own), nnx.Conv(4, 4, (1, 1), **own)
    m.up = nnx.ConvTranspose(4, 2, (2, 2), 2, **own)
    m.last_norm, m.head = nnx.LayerNorm(128, epsilon=1e-5, **own), nnx.Linear(128, 5, **own)
    m.eval()
    return m


def mlx(fault=None):
    import mlx.core as mx
    from mlx import nn

    ops = _channels_last(lambda *given: mx.pad(*given), nn.relu, nn.Tanh())
    m = type("Net", (nn.Module,), {"__call__": lambda m, x: forward(m, mx.array(x), fault, ops)})()
    m.stem, m.norm = nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm(4)
    m.left, m.right, m.up = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 2, 2, 2)
    m.last_norm, m.head = nn.LayerNorm(128), nn.Linear(128, 5)
    return m.eval()


def exported(model, *inputs):
    """With random weights and without names. Also gives the first output."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5, 1.5) if "var" in name else value.normal_(std=0.4)
    torch.onnx.export(model.eval(), tuple(map(torch.from_numpy, inputs)), file := io.BytesIO(), dynamo=False)
    data = strip_names(onnx.load_from_string(file.getvalue())).SerializeToString()
    session = onnxruntime.InferenceSession(data)
    return data, session.run(None, {value.name: x for value, x in zip(session.get_inputs(), inputs)})[0]


def assert_close(actual, expected):
    actual = actual.detach() if torch.is_tensor(actual) else actual
    assert np.abs(np.asarray(actual) - expected).max() <= 1e-5 * np.abs(expected).max()


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(40, 12)
        self.attention = torch.nn.MultiheadAttention(12, 3, batch_first=True)
        self.recurrent = torch.nn.LSTM(12, 5, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        x = self.words(tokens)
        return self.recurrent(self.attention(x, x, x, need_weights=False)[0])[0]


TOKENS = np.array([[3, 39, 0, 17, 8, 21]])


def into_keras():
    import keras as library
    from keras import layers

    data, expected = exported(pytorch(), IMAGES)
    converter.load_into(model := keras(), data)
    assert_close(model(np.moveaxis(IMAGES, 1, -1)), expected)

    tokens = library.Input((6,), dtype="int32")
    x = layers.Embedding(40, 12)(tokens)
    both = layers.Bidirectional(layers.LSTM(5, return_sequences=True))
    model = library.Model(tokens, both(layers.MultiHeadAttention(3, 4)(x, x)))
    data, expected = exported(Sequences(), TOKENS)
    converter.load_into(model, data)
    assert_close(model(TOKENS), expected)

    convs = torch.nn.Conv2d(3, 6, 3, groups=3, bias=False), torch.nn.Conv2d(6, 4, 1), torch.nn.PReLU(4)
    data, expected = exported(torch.nn.Sequential(*convs, torch.nn.Conv2d(4, 4, 3, groups=2)), IMAGES)
    chain = [layers.SeparableConv2D(4, 3, depth_multiplier=2), layers.PReLU(), layers.Conv2D(4, 3, groups=2)]
    converter.load_into(model := library.Sequential([library.Input((8, 8, 3)), *chain]), data)
    assert_close(model(np.moveaxis(IMAGES, 1, -1)), np.moveaxis(expected, 1, -1))
    return library.backend.backend()


if __name__ == "__main__":
    sys.stdout.write(into_keras())
