"""Small networks that spend their time in less usual layers, for the zoo."""

import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


def atrous_pyramid():
    branches = Branches(nn.Conv2d(960, 256, 3, 1, rate, rate) for rate in (12, 24, 36))
    return nn.Sequential(nn.Conv2d(160, 960, 1), branches, nn.ReLU(), nn.Conv2d(768, 21, 1))


def pooling_pyramid():
    branches = Branches(nn.MaxPool2d(side, 1, side // 2) for side in (5, 9, 13))
    return nn.Sequential(nn.Conv2d(64, 256, 1), branches, nn.Conv2d(768, 64, 1))


def heatmap_head():
    return nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 80, 1), nn.Sigmoid())


def pooled_input():
    return nn.Sequential(nn.MaxPool2d(3, 2, 1))


def siren():
    sine = Function(lambda x: torch.sin(30 * x))
    return nn.Sequential(nn.Linear(2, 128), sine, nn.Linear(128, 128), sine, nn.Linear(128, 3))


def sorted_probabilities():
    return nn.Sequential(nn.Softmax(-1), Function(lambda x: x.sort(descending=True)[0].cumsum(-1)))


def nearest_neighbours():
    return nn.Sequential(nn.Linear(128, 100_000, bias=False), Function(lambda x: x.topk(10)[0]))


def lstm():
    return nn.Sequential(
        nn.LSTM(80, 128, 2, batch_first=True), Function(lambda results: results[0])
    )


def attention_pooling():
    def pool(x):
        scores = x @ x.mean(1)[:, :, None]
        return scores.transpose(1, 2).softmax(-1) @ x

    return nn.Sequential(Function(pool))


def filter_banks():
    return nn.Sequential(
        nn.Conv2d(3, 64, 4, 4),
        nn.Conv2d(64, 128, 7, 2, 3, groups=64),
        nn.ConvTranspose2d(128, 128, 4, 2, 1, groups=128),
        nn.Conv2d(128, 8, 1),
    )
