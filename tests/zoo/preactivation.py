"""A pre-activation ResNet: exporters fold each block's second batch norm and keep its first."""

import torch
from torch import nn
from torch.nn import functional as F


class PreActBlock(nn.Module):
    def __init__(self, inplanes, planes, stride=1):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inplanes)
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(inplanes, planes, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x):
        out = F.relu(self.bn1(x))
        shortcut = x if self.shortcut is None else self.shortcut(out)
        return self.conv2(F.relu(self.bn2(self.conv1(out)))) + shortcut


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False)
        self.layer1 = nn.Sequential(PreActBlock(8, 8), PreActBlock(8, 8))
        self.layer2 = nn.Sequential(PreActBlock(8, 16, 2), PreActBlock(16, 16))
        self.bn = nn.BatchNorm2d(16)
        self.linear = nn.Linear(16, 10)

    def forward(self, x):
        x = F.relu(self.bn(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear(F.avg_pool2d(x, 8).flatten(1))


class Unit(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        self.conv_a = nn.Conv2d(c_in, c_out, 3, c_out // c_in, 1, bias=False)
        self.conv_b = nn.Conv2d(c_out, c_out, 3, 1, 1, bias=False)
        self.norm_a = nn.BatchNorm2d(c_in)
        self.norm_b = nn.BatchNorm2d(c_out)
        self.projection = nn.Conv2d(c_in, c_out, 1, 2, bias=False) if c_in != c_out else None

    def forward(self, x):
        activated = self.norm_a(x).relu()
        h = self.conv_b(self.norm_b(self.conv_a(activated)).relu())
        return h + (x if self.projection is None else self.projection(activated))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_conv = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.trunk = nn.Sequential(Unit(8, 8), Unit(8, 8), Unit(8, 16), Unit(16, 16))
        self.head = nn.Sequential(
            nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
        )

    def forward(self, image):
        return self.head(self.trunk(self.input_conv(image)))


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
