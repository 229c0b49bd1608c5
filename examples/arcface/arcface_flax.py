"""ArcFace's IResNet in Flax NNX. It takes images of shape [N, 112, 112, 3].

weightport convert w600k_r50.onnx -c arcface-r50 --layout flax -o r50.safetensors

model = load(r50(), "r50.safetensors")
embeddings = model(images)
"""

import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import unflatten_dict
from safetensors.flax import load_file


def conv(inputs, outputs, size, stride, rngs):
    # At stride 2, the default "SAME" pads only the bottom and right; the ONNX model pads every side.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


def norm(channels, rngs):
    return nnx.BatchNorm(channels, epsilon=1e-5, rngs=rngs)


class PReLU(nnx.Module):
    """A slope for each channel, where nnx.PReLU has one for all."""

    def __init__(self, channels):
        self.negative_slope = nnx.Param(jnp.full(channels, 0.25, jnp.float32))

    def __call__(self, x):
        return jnp.where(x >= 0, x, self.negative_slope[...] * x)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.bn1 = norm(inputs, rngs)
        self.conv1 = conv(inputs, outputs, 3, 1, rngs)
        self.bn2 = norm(outputs, rngs)
        self.prelu = PReLU(outputs)
        self.conv2 = conv(outputs, outputs, 3, stride, rngs)
        self.bn3 = norm(outputs, rngs)
        self.downsample = nnx.List(
            [conv(inputs, outputs, 1, stride, rngs), norm(outputs, rngs)] if stride > 1 else []
        )

    def __call__(self, x):
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        y = self.bn3(self.conv2(y))
        for layer in self.downsample:
            x = layer(x)
        return y + x


def stage(inputs, outputs, depth, rngs):
    first = Block(inputs, outputs, 2, rngs)
    return nnx.List([first, *(Block(outputs, outputs, 1, rngs) for _ in range(depth - 1))])


class IResNet(nnx.Module):
    def __init__(self, depths, width, embedding, rngs):
        self.conv1 = conv(3, width, 3, 1, rngs)
        self.bn1 = norm(width, rngs)
        self.prelu = PReLU(width)
        self.layer1 = stage(width, width, depths[0], rngs)
        self.layer2 = stage(width, 2 * width, depths[1], rngs)
        self.layer3 = stage(2 * width, 4 * width, depths[2], rngs)
        self.layer4 = stage(4 * width, 8 * width, depths[3], rngs)
        self.bn2 = norm(8 * width, rngs)
        self.fc = nnx.Linear(7 * 7 * 8 * width, embedding, rngs=rngs)
        self.features = norm(embedding, rngs)

    def __call__(self, x):
        x = self.prelu(self.bn1(self.conv1(x)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.features(self.fc(self.bn2(x).reshape(len(x), -1)))


def iresnet(depths=(3, 4, 14, 3), width=64, embedding=512):
    return IResNet(depths, width, embedding, nnx.Rngs(0))


def r50():
    return iresnet()


def r100():
    return iresnet(depths=(3, 13, 30, 3))


def narrow():
    """The model that fits arcface_r50_narrow.onnx."""
    return iresnet(width=4, embedding=32)


def load(model, path):
    """Fill the model from a safetensors file and return it in inference mode."""
    weights = load_file(path)
    # Looking up each of the model's own paths makes a missing weight an error.
    state = {keys: weights[".".join(map(str, keys))] for keys, _ in nnx.to_flat_state(nnx.state(model))}
    nnx.update(model, unflatten_dict(state))
    model.eval()
    return model
