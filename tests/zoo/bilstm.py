"""A tagger on a two-layer bidirectional LSTM, whose four directions all have equal shapes."""

import torch
from torch import nn

VOCABULARY, WIDTH, STATE = 30, 12, 6


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, STATE, num_layers=2, bidirectional=True, batch_first=True)
        self.hidden2tag = nn.Linear(2 * STATE, 5)

    def forward(self, ids):
        return self.hidden2tag(self.lstm(self.embedding(ids))[0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, STATE, num_layers=2, bidirectional=True)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, tokens):
        states, _ = self.rnn(self.embed(tokens.T))
        return states.transpose(0, 1)


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.classifier = nn.Sequential(nn.Dropout(0.1), nn.Linear(2 * STATE, 5))

    def forward(self, tokens):
        return self.classifier(self.encoder(tokens))


def inputs(generator):
    return (torch.randint(VOCABULARY, (2, 7), generator=generator),)
