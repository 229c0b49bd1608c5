"""ArcFace's IResNet in Flax linen. It takes images of shape [N, 112, 112, 3].

weightport convert w600k_r50.onnx -c arcface-r50 --layout flax-linen -o r50.safetensors

model = r50()
embeddings = model.apply(load(model, "r50.safetensors"), images)
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.serialization import from_state_dict
from flax.traverse_util import unflatten_dict
from safetensors.flax import load_file


def conv(outputs, size, stride=1):
    # At stride 2, the default "SAME" pads only the bottom and right; the ONNX model pads every side.
    return nn.Conv(outputs, (size, size), stride, padding=size // 2, use_bias=False)


def norm():
    return nn.BatchNorm(use_running_average=True, epsilon=1e-5)


class PReLU(nn.Module):
    """A slope for each channel, where nn.PReLU has one for all."""

    @nn.compact
    def __call__(self, x):
        slope = self.param("negative_slope", nn.initializers.constant(0.25), x.shape[-1:])
        return jnp.where(x >= 0, x, slope * x)


class Block(nn.Module):
    outputs: int
    stride: int

    def setup(self):
        self.bn1 = norm()
        self.conv1 = conv(self.outputs, 3)
        self.bn2 = norm()
        self.prelu = PReLU()
        self.conv2 = conv(self.outputs, 3, self.stride)
        self.bn3 = norm()
        self.downsample = [conv(self.outputs, 1, self.stride), norm()] if self.stride > 1 else []

    def __call__(self, x):
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        y = self.bn3(self.conv2(y))
        for layer in self.downsample:
            x = layer(x)
        return y + x


def stage(outputs, depth):
    return [Block(outputs, 1 if index else 2) for index in range(depth)]


class IResNet(nn.Module):
    depths: tuple[int, ...]
    width: int
    embedding: int

    def setup(self):
        self.conv1 = conv(self.width, 3)
        self.bn1 = norm()
        self.prelu = PReLU()
        self.layer1 = stage(self.width, self.depths[0])
        self.layer2 = stage(2 * self.width, self.depths[1])
        self.layer3 = stage(4 * self.width, self.depths[2])
        self.layer4 = stage(8 * self.width, self.depths[3])
        self.bn2 = norm()
        self.fc = nn.Dense(self.embedding)
        self.features = norm()

    def __call__(self, x):
        x = self.prelu(self.bn1(self.conv1(x)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.features(self.fc(self.bn2(x).reshape(len(x), -1)))


def iresnet(depths=(3, 4, 14, 3), width=64, embedding=512):
    return IResNet(depths, width, embedding)


def r50():
    return iresnet()


def r100():
    return iresnet(depths=(3, 13, 30, 3))


def narrow():
    """The model that fits arcface_r50_narrow.onnx."""
    return iresnet(width=4, embedding=32)


def load(model, path):
    """Read the variables for model.apply from a safetensors file. A missing weight is an error."""
    expected = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 112, 112, 3)))
    return from_state_dict(expected, unflatten_dict(load_file(path), sep="."))
