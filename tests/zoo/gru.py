"""A forecaster on a two-layer GRU. The target has one module for each layer."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 8


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(5, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, num_layers=2, batch_first=True)
        self.fc = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.fc(self.gru(F.relu(self.proj(x)))[0][:, -1])


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn1 = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.rnn2 = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.prenet = nn.Sequential(nn.Linear(5, WIDTH), nn.ReLU())
        self.readout = nn.Linear(WIDTH, 3)

    def forward(self, series):
        states, _ = self.rnn1(self.prenet(series))
        _, last = self.rnn2(states)
        return self.readout(last[0])


def inputs(generator):
    return (torch.randn(2, 7, 5, generator=generator),)
