"""A perceptron with eleven equal square layers, so that alphabetical order (1, 10, 2) is wrong."""

import torch
from torch import nn


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(10, 16), nn.Tanh()]
        for _ in range(11):
            layers += [nn.Linear(16, 16), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(16, 5))

    def forward(self, x):
        return self.net(x)


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layer = nn.Linear(10, 16)
        self.output_layer = nn.Linear(16, 5)
        self.hidden = nn.ModuleList(nn.Linear(16, 16) for _ in range(11))

    def forward(self, features):
        h = self.input_layer(features).tanh()
        for layer in self.hidden:
            h = layer(h).tanh()
        return self.output_layer(h)


def inputs(generator):
    return (torch.randn(4, 10, generator=generator),)
