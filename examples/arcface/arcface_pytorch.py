"""ArcFace's IResNet in PyTorch. It takes images of shape [N, 3, 112, 112].

weightport convert w600k_r50.onnx -c arcface-r50 --layout pytorch -o r50.safetensors

model = load(r50(), "r50.safetensors")
embeddings = model(images)
"""

from safetensors.torch import load_file
from torch import nn


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs, eps=1e-5)
        self.conv1 = conv(inputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs, eps=1e-5)
        self.prelu = nn.PReLU(outputs)
        self.conv2 = conv(outputs, outputs, 3, stride)
        self.bn3 = nn.BatchNorm2d(outputs, eps=1e-5)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs, eps=1e-5)
            )

    def forward(self, x):
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(y)) + self.downsample(x)


def stage(inputs, outputs, depth):
    return nn.Sequential(Block(inputs, outputs, 2), *(Block(outputs, outputs, 1) for _ in range(depth - 1)))


class IResNet(nn.Module):
    def __init__(self, depths, width, embedding):
        super().__init__()
        self.conv1 = conv(3, width, 3)
        self.bn1 = nn.BatchNorm2d(width, eps=1e-5)
        self.prelu = nn.PReLU(width)
        self.layer1 = stage(width, width, depths[0])
        self.layer2 = stage(width, 2 * width, depths[1])
        self.layer3 = stage(2 * width, 4 * width, depths[2])
        self.layer4 = stage(4 * width, 8 * width, depths[3])
        self.bn2 = nn.BatchNorm2d(8 * width, eps=1e-5)
        self.fc = nn.Linear(8 * width * 7 * 7, embedding)
        self.features = nn.BatchNorm1d(embedding, eps=1e-5)

    def forward(self, x):
        x = self.prelu(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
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
    model.load_state_dict(load_file(path))
    return model.eval()
