"""A ResNet of bottlenecks. In the first, the last conv and the shortcut conv have equal shapes."""

import torch
from torch import nn
from torch.nn import functional as F


class Bottleneck(nn.Module):
    def __init__(self, inplanes, planes, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.conv3 = nn.Conv2d(planes, 4 * planes, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * planes)
        self.downsample = nn.Identity()
        if inplanes != 4 * planes:
            self.downsample = nn.Sequential(
                nn.Conv2d(inplanes, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes)
            )

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)))
        out = F.relu(self.bn2(self.conv2(out)))
        return F.relu(self.bn3(self.conv3(out)) + self.downsample(x))


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(6)
        self.layer1 = nn.Sequential(Bottleneck(6, 6), Bottleneck(24, 6))
        self.layer2 = nn.Sequential(Bottleneck(24, 8, 2), Bottleneck(32, 8))
        self.fc = nn.Linear(32, 10)

    def forward(self, x):
        x = self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def conv_bn(c_in, c_out, size=1, stride=1):
    return nn.Sequential(nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(c_out))


class Unit(nn.Module):
    def __init__(self, c_in, c_mid, c_out, stride):
        super().__init__()
        self.skip = conv_bn(c_in, c_out, 1, stride) if c_in != c_out else nn.Identity()
        self.reduce = conv_bn(c_in, c_mid)
        self.spatial = conv_bn(c_mid, c_mid, 3, stride)
        self.expand = conv_bn(c_mid, c_out)

    def forward(self, x):
        return (self.skip(x) + self.expand(self.spatial(self.reduce(x).relu()).relu())).relu()


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 6, 3)
        self.stages = nn.Sequential(
            nn.Sequential(Unit(6, 6, 24, 1), Unit(24, 6, 24, 1)),
            nn.Sequential(Unit(24, 8, 32, 2), Unit(32, 8, 32, 1)),
        )
        self.classifier = nn.Linear(32, 10)

    def forward(self, image):
        return self.classifier(self.stages(self.stem(image).relu()).mean((2, 3)))


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
