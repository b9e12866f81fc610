"""Models for `[model] factory`, fit and unfit."""

import torch
from torch import nn


class Wrapped(nn.Module):
    def __init__(self, inputs, outputs, forward):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 6), nn.Linear(6, outputs)
        self.gain, self.run = nn.Parameter(torch.zeros(6)), forward

    def forward(self, x):
        return self.last(self.run(self, self.first(x)))


def wrapping(forward):
    return lambda inputs, outputs: Wrapped(inputs, outputs, forward)


def with_layer(make):
    return lambda inputs, outputs: nn.Sequential(
        nn.Linear(inputs, 6), make(), nn.Linear(6, outputs)
    )


gated = wrapping(lambda model, x: x.tanh() * (1 + model.gain))
sorting = wrapping(lambda model, x: x.flip(0)[torch.arange(len(x)).flip(0)])
centring = wrapping(lambda model, x: x - model.gain * x.mean(dim=0))
branching = wrapping(lambda model, x: x if x.sum() > 0 else -x)
noisy = wrapping(lambda model, x: x + torch.randn_like(x))
layer_norm = with_layer(lambda: nn.LayerNorm(6))
batch_norm = with_layer(lambda: nn.BatchNorm1d(6))


def too_wide(inputs):
    return nn.Linear(inputs, 7)


def other_inputs():
    return nn.Linear(99, 2)


def no_model():
    return "model"


def for_images(inputs, outputs):
    layers = nn.Conv2d(inputs[0], 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, outputs))
