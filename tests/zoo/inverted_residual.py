"""Inverted residual blocks with depthwise convs and squeeze-excite, as in EfficientNet."""

import torch
from torch import nn
from torch.nn import functional as F


def conv_norm_activation(inputs, outputs, size, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class SqueezeExcitation(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.fc1 = nn.Conv2d(channels, channels // 4, 1)
        self.fc2 = nn.Conv2d(channels // 4, channels, 1)

    def forward(self, x):
        return x * self.fc2(F.silu(self.fc1(F.adaptive_avg_pool2d(x, 1)))).sigmoid()


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        hidden = 3 * inputs
        self.block = nn.Sequential(
            conv_norm_activation(inputs, hidden, 1),
            conv_norm_activation(hidden, hidden, 3, stride, groups=hidden),
            SqueezeExcitation(hidden),
            conv_norm_activation(hidden, outputs, 1, activation=nn.Identity),
        )
        self.residual = stride == 1

    def forward(self, x):
        return x + self.block(x) if self.residual else self.block(x)


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            conv_norm_activation(3, 8, 3),
            InvertedResidual(8, 8, 1),
            InvertedResidual(8, 12, 2),
            InvertedResidual(12, 12, 1),
            conv_norm_activation(12, 32, 1),
        )
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(32, 10))

    def forward(self, x):
        return self.classifier(F.adaptive_avg_pool2d(self.features(x), 1).flatten(1))


class MBConv(nn.Module):
    def __init__(self, c_in, c_out, stride):
        super().__init__()
        c_mid = c_in * 3
        self.expand_conv = nn.Conv2d(c_in, c_mid, 1, bias=False)
        self.expand_bn = nn.BatchNorm2d(c_mid)
        self.depthwise_conv = nn.Conv2d(c_mid, c_mid, 3, stride, 1, groups=c_mid, bias=False)
        self.depthwise_bn = nn.BatchNorm2d(c_mid)
        self.project_conv = nn.Conv2d(c_mid, c_out, 1, bias=False)
        self.project_bn = nn.BatchNorm2d(c_out)
        self.se_reduce = nn.Conv2d(c_mid, c_mid // 4, 1)
        self.se_expand = nn.Conv2d(c_mid // 4, c_mid, 1)

    def forward(self, x):
        h = F.silu(self.expand_bn(self.expand_conv(x)))
        h = F.silu(self.depthwise_bn(self.depthwise_conv(h)))
        gate = self.se_expand(F.silu(self.se_reduce(h.mean((2, 3), keepdim=True))))
        h = self.project_bn(self.project_conv(gate.sigmoid() * h))
        return h + x if h.shape == x.shape else h


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.bn_stem = nn.BatchNorm2d(8)
        self.blocks = nn.Sequential(MBConv(8, 8, 1), MBConv(8, 12, 2), MBConv(12, 12, 1))
        self.conv_head = nn.Conv2d(12, 32, 1, bias=False)
        self.bn_head = nn.BatchNorm2d(32)
        self.fc = nn.Linear(32, 10)

    def forward(self, image):
        h = self.blocks(F.silu(self.bn_stem(self.conv_stem(image))))
        return self.fc(F.silu(self.bn_head(self.conv_head(h))).mean((2, 3)))


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
