"""Inception blocks, whose parallel branches begin with 1x1 convs of equal shapes."""

import torch
from torch import nn
from torch.nn import functional as F


class BasicConv(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return F.relu(self.bn(self.conv(x)))


class Inception(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.branch1 = BasicConv(inputs, 8, 1)
        self.branch2 = nn.Sequential(BasicConv(inputs, 6, 1), BasicConv(6, 8, 3))
        self.branch3 = nn.Sequential(BasicConv(inputs, 6, 1), BasicConv(6, 4, 5))
        self.branch4 = nn.Sequential(nn.MaxPool2d(3, 1, 1), BasicConv(inputs, 4, 1))

    def forward(self, x):
        return torch.cat([self.branch1(x), self.branch2(x), self.branch3(x), self.branch4(x)], 1)


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = BasicConv(3, 12, 3)
        self.inception3a = Inception(12)
        self.inception3b = Inception(24)
        self.fc = nn.Linear(24, 10)

    def forward(self, x):
        x = self.inception3b(self.inception3a(self.conv1(x)))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def unit(c_in, c_out, size=1):
    return nn.Sequential(
        nn.Conv2d(c_in, c_out, size, padding=size // 2, bias=False), nn.BatchNorm2d(c_out), nn.ReLU()
    )


class Mixed(nn.Module):
    def __init__(self, c_in):
        super().__init__()
        self.reduce3x3 = unit(c_in, 6)
        self.reduce5x5 = unit(c_in, 6)
        self.pool_proj = unit(c_in, 4)
        self.conv1x1 = unit(c_in, 8)
        self.conv3x3 = unit(6, 8, 3)
        self.conv5x5 = unit(6, 4, 5)

    def forward(self, x):
        pooled = self.pool_proj(F.max_pool2d(x, 3, stride=1, padding=1))
        medium, large = self.conv3x3(self.reduce3x3(x)), self.conv5x5(self.reduce5x5(x))
        return torch.cat([self.conv1x1(x), medium, large, pooled], dim=1)


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(3, 12, 3)
        self.mixed = nn.Sequential(Mixed(12), Mixed(24))
        self.logits = nn.Linear(24, 10)

    def forward(self, image):
        return self.logits(self.mixed(self.stem(image)).mean((2, 3)))


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
