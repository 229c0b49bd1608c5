"""A ResNet of basic blocks. The target defines each shortcut first."""

import torch
from torch import nn
from torch.nn import functional as F


class BasicBlock(nn.Module):
    def __init__(self, inplanes, planes, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inplanes, planes, 1, stride, bias=False), nn.BatchNorm2d(planes)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(out + self.downsample(x))


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(8)
        self.layer1 = nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))
        self.layer2 = nn.Sequential(BasicBlock(8, 16, 2), BasicBlock(16, 16))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        x = self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))
        return self.fc(self.avgpool(x).flatten(1))


class ConvNorm(nn.Module):
    def __init__(self, c_in, c_out, size, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(c_out)

    def forward(self, x):
        return self.norm(self.conv(x))


class ResidualUnit(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        self.shortcut = ConvNorm(c_in, c_out, 1, 2) if c_in != c_out else nn.Identity()
        self.body = nn.Sequential(
            ConvNorm(c_in, c_out, 3, c_out // c_in), nn.ReLU(), ConvNorm(c_out, c_out, 3)
        )

    def forward(self, x):
        return F.relu(self.shortcut(x) + self.body(x))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = ConvNorm(3, 8, 3)
        self.units = nn.Sequential(*(ResidualUnit(*c) for c in [(8, 8), (8, 8), (8, 16), (16, 16)]))
        self.head = nn.Linear(16, 10)

    def forward(self, image):
        return self.head(self.units(F.relu(self.stem(image))).mean((2, 3)))


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
