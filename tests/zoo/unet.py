"""A U-Net with group norms and transposed convs. The target keeps each kind of part in its own list."""

import torch
from torch import nn
from torch.nn import functional as F


def double_conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(2, outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(2, outputs),
        nn.ReLU(),
    )


class Up(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.up = nn.ConvTranspose2d(inputs, outputs, 2, 2)
        self.conv = double_conv(inputs, outputs)

    def forward(self, x, skip):
        return self.conv(torch.cat([skip, self.up(x)], 1))


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.inc = double_conv(3, 4)
        self.down1 = nn.Sequential(nn.MaxPool2d(2), double_conv(4, 8))
        self.down2 = nn.Sequential(nn.MaxPool2d(2), double_conv(8, 16))
        self.up1 = Up(16, 8)
        self.up2 = Up(8, 4)
        self.outc = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x1 = self.inc(x)
        x2 = self.down1(x1)
        return self.outc(self.up2(self.up1(self.down2(x2), x2), x1))


class ConvBlock(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        self.conv1 = nn.Conv2d(c_in, c_out, 3, padding=1)
        self.conv2 = nn.Conv2d(c_out, c_out, 3, padding=1)
        self.norm1 = nn.GroupNorm(2, c_out)
        self.norm2 = nn.GroupNorm(2, c_out)

    def forward(self, x):
        return self.norm2(self.conv2(self.norm1(self.conv1(x)).relu())).relu()


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList([ConvBlock(3, 4), ConvBlock(4, 8)])
        self.decoders = nn.ModuleList([ConvBlock(16, 8), ConvBlock(8, 4)])
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(c, c // 2, 2, stride=2) for c in (16, 8))
        self.bottleneck = ConvBlock(8, 16)
        self.final = nn.Conv2d(4, 2, 1)

    def forward(self, h):
        skips = []
        for encoder in self.encoders:
            skips.append(encoder(h))
            h = F.max_pool2d(skips[-1], 2)
        h = self.bottleneck(h)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            h = decoder(torch.cat([skips.pop(), upsampler(h)], dim=1))
        return self.final(h)


def inputs(generator):
    return (torch.randn(2, 3, 16, 16, generator=generator),)
