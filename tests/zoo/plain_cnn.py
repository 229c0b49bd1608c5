"""A VGG-like CNN whose head flattens a feature map that is not square."""

import torch
from torch import nn
from torch.nn import functional as F


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 12, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.classifier = nn.Sequential(nn.Linear(12 * 3 * 4, 20), nn.ReLU(), nn.Dropout(), nn.Linear(20, 10))

    def forward(self, x):
        return self.classifier(self.features(x).flatten(1))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(144, 20)
        self.fc2 = nn.Linear(20, 10)
        self.conv1_1 = nn.Conv2d(3, 8, 3, padding=1)
        self.conv1_2 = nn.Conv2d(8, 8, 3, padding=1)
        self.conv2_1 = nn.Conv2d(8, 8, 3, padding=1)
        self.conv2_2 = nn.Conv2d(8, 12, 3, padding=1)

    def forward(self, image):
        h = F.max_pool2d(F.relu(self.conv1_2(F.relu(self.conv1_1(image)))), 2)
        h = F.max_pool2d(F.relu(self.conv2_2(F.relu(self.conv2_1(h)))), 2)
        return self.fc2(F.relu(self.fc1(h.reshape(-1, 144))))


def inputs(generator):
    return (torch.randn(2, 3, 12, 16, generator=generator),)
