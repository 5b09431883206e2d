"""The stored files hold a hash of this file, so it must not change."""

import os

import torch
from pytorch_lightning import Callback
from torch import nn

from faceprobe import Backbone, Head, Site


class Swish(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(beta))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class CosineHead(Head):
    def __init__(self, features, classes, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(features, classes, bias=False), scale

    def forward(self, features):
        return self.scale * self.linear(nn.functional.normalize(features))


class SmallNet(Backbone):
    size = 16

    def __init__(self, weights):
        super().__init__({"conv": nn.Conv2d(3, 4, 5, stride=3), "relu": Site(nn.ReLU())})


class Interrupt(Callback):
    def on_train_batch_end(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("INTERRUPT_AT_STEP"):
            raise KeyboardInterrupt
