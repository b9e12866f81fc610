"""One round of DP-SGD at a site: Opacus's per-record clipping, with our sampling and noise.

All use of Opacus's optimizer is here. `make_private` is avoided because it derives the sampling
rate from the true number of rows, and its secure mode needs a package that no longer installs.
"""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedassay.arrays import Array
from fedassay.nodes.workers import block_sizes
from fedassay.secure.mechanisms import Noise
from fedassay.study import Training


@dataclass(frozen=True)
class Round:
    """`centre` is the mean of the points where steps began. `zeroed` is exact and stays local."""

    update: Array
    centre: Array
    zeroed: int


class _Optimizer(DPOptimizer):
    """Sensitivity of each step's sum: `max_grad_norm`, whatever the checkpoint or the records."""

    def __init__(self, model: nn.Module, training: Training, declared: int, noise: Noise) -> None:
        # The divisor is the expected batch size, from the declared count and never the true one.
        step_size = training.learning_rate / (noise.cost.sample_rate * declared)
        super().__init__(
            torch.optim.SGD(model.parameters(), lr=step_size),
            noise_multiplier=noise.cost.noise_multiplier,
            max_grad_norm=training.clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        self.noise = noise
        self.zeroed = 0

    def clip_and_accumulate(self) -> None:
        # One NaN would otherwise spread to every weight and show that its record was sampled.
        norms = torch.stack([gradients.flatten(1).norm(dim=1) for gradients in self.grad_samples])
        if (broken := ~norms.norm(dim=0).isfinite()).any():
            self.zeroed += int(broken.sum())
            for gradients in self.grad_samples:
                gradients[broken] = 0
        super().clip_and_accumulate()

    def add_noise(self) -> None:
        total = parameters_to_vector(parameter.summed_grad for parameter in self.params)
        noised = self.noise.add(total.detach().numpy(), sensitivity=self.max_grad_norm)
        pieces = torch.from_numpy(noised).float().split([p.numel() for p in self.params])
        for parameter, piece in zip(self.params, pieces, strict=True):
            parameter.grad = piece.view_as(parameter)


def train_round(
    model: nn.Module,
    checkpoint: Array,
    inputs: Array,
    labels: Array,
    *,
    training: Training,
    declared: int,
    noise: Noise,
) -> Round:
    """Take the charged number of steps from `checkpoint`. An empty batch is noised too."""
    model = copy.deepcopy(model).train()
    vector_to_parameters(torch.tensor(checkpoint), model.parameters())
    hooked = GradSampleModule(model, loss_reduction="sum")
    optimizer = _Optimizer(model, training, declared, noise)
    centre = np.zeros(len(checkpoint))
    for _ in range(noise.cost.steps):
        centre += _position(model) / noise.cost.steps
        batch = noise.sample(len(labels))
        pieces = np.split(
            batch, np.cumsum(block_sizes(len(batch), len(checkpoint)))[:-1].astype(int)
        )
        for index, piece in enumerate(pieces, start=1):
            optimizer.zero_grad()
            optimizer.signal_skip_step(index < len(pieces))
            logits = hooked(torch.from_numpy(inputs[piece]))
            loss = nn.functional.cross_entropy(
                logits, torch.from_numpy(labels[piece]), reduction="sum"
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")
                loss.backward()
            optimizer.step()
    return Round(_position(model) - checkpoint, centre.astype(np.float32), optimizer.zeroed)


def _position(model: nn.Module) -> Array:
    return parameters_to_vector(model.parameters()).detach().numpy()
