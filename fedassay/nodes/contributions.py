"""Each validation patient's two vectors, measured and clipped block by block.

The first is its gradients in all rounds, and the second its values of all sites in all rounds.
Each is clipped as a whole, so a patient moves each sum by at most that sum's clip.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedassay.arrays import Array
from fedassay.secure.mechanisms import clip_scales, clipped_sum
from fedassay.valuation.gradients import RecordGradients, record_gradients
from fedassay.valuation.site_values import with_totals


@dataclass(frozen=True)
class Contributions:
    """`points` is (rounds, parameters) and `updates` (rounds, sites, parameters), in float64."""

    model: nn.Module
    points: Array
    updates: Array

    @property
    def numbers_per_row(self) -> int:
        rounds, sites, _ = self.updates.shape
        return int(rounds * (1 + sites)) * sum(map(len, self.model.parameters()))

    def norms(self, inputs: Array, labels: Array) -> tuple[Array, Array, Array]:
        """Per patient: the norms of its two vectors, and whether all its gradients were finite."""
        gradients, norms, values = self._measure(inputs, labels)
        finite = torch.stack([each.finite for each in gradients]).all(dim=0)
        return norms, np.linalg.norm(values, axis=1), finite.numpy()

    def sums(
        self, inputs: Array, labels: Array, *, direction_clip: float, site_clip: float
    ) -> tuple[Array, Array]:
        """The block's clipped sums, (rounds, parameters) and (rounds + 1, sites)."""
        gradients, norms, values = self._measure(inputs, labels)
        scales = torch.from_numpy(clip_scales(norms, direction_clip))
        direction = torch.stack([each.scaled(scales).sum() for each in gradients])
        return direction.numpy(), clipped_sum(values, site_clip).reshape(len(gradients) + 1, -1)

    def _measure(self, inputs: Array, labels: Array) -> tuple[list[RecordGradients], Array, Array]:
        block = torch.tensor(inputs, dtype=torch.float64), torch.tensor(labels)
        gradients = [
            record_gradients(self.model, torch.tensor(point), *block) for point in self.points
        ]
        norms = torch.stack([each.norms for each in gradients]).norm(dim=0)
        by_round = [
            -each.dot(torch.tensor(updates))
            for each, updates in zip(gradients, self.updates, strict=True)
        ]
        values = with_totals(torch.stack(by_round, dim=1).numpy())
        return gradients, norms.numpy(), values.reshape(len(labels), -1)
