"""ArcFace's IResNet in MLX. It takes images of shape [N, 112, 112, 3].

weightport convert w600k_r50.onnx -c arcface-r50 --layout mlx -o r50.safetensors

model = load(r50(), "r50.safetensors")
embeddings = model(images)
"""

from mlx import nn


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def norm(channels):
    return nn.BatchNorm(channels, eps=1e-5)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1 = norm(inputs)
        self.conv1 = conv(inputs, outputs, 3)
        self.bn2 = norm(outputs)
        self.prelu = nn.PReLU(outputs)
        self.conv2 = conv(outputs, outputs, 3, stride)
        self.bn3 = norm(outputs)
        self.downsample = [conv(inputs, outputs, 1, stride), norm(outputs)] if stride > 1 else []

    def __call__(self, x):
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        y = self.bn3(self.conv2(y))
        for layer in self.downsample:
            x = layer(x)
        return y + x


def stage(inputs, outputs, depth):
    return [Block(inputs, outputs, 2), *(Block(outputs, outputs, 1) for _ in range(depth - 1))]


class IResNet(nn.Module):
    def __init__(self, depths, width, embedding):
        super().__init__()
        self.conv1 = conv(3, width, 3)
        self.bn1 = norm(width)
        self.prelu = nn.PReLU(width)
        self.layer1 = stage(width, width, depths[0])
        self.layer2 = stage(width, 2 * width, depths[1])
        self.layer3 = stage(2 * width, 4 * width, depths[2])
        self.layer4 = stage(4 * width, 8 * width, depths[3])
        self.bn2 = norm(8 * width)
        self.fc = nn.Linear(7 * 7 * 8 * width, embedding)
        self.features = norm(embedding)

    def __call__(self, x):
        x = self.prelu(self.bn1(self.conv1(x)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.features(self.fc(self.bn2(x).flatten(1)))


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
    """Fill the model from a safetensors file and return it in inference mode."""
    model.load_weights(str(path))
    model.eval()
    return model
