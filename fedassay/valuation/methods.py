"""A method is a site's features times a validator's direction.

    value_j = sum over rounds t of  weight * <clip(g_j(centre_t)), u_t>

`u_t` is the mean validation gradient, taken where the method says. `centre_t` is the mean of the
points at which the site took its steps in round t: for a quadratic loss, the gradient there is
exactly the mean of the gradients that it applied.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedassay.arrays import Array
from fedassay.study import Study
from fedassay.valuation.gradients import RecordGradients, record_gradients


def direction_points(study: Study, checkpoints: Array) -> Array:
    """Where the validation gradient is taken in each round, shape (rounds, parameters).

    The gradient at a round's midpoint is `g + H D / 2` up to second order in the step D, which
    gives In-run Shapley without a Hessian. TracIn and first order use the round's start.
    """
    checkpoints = checkpoints.astype(np.float64)
    if study.valuation.second_order:
        return np.asarray((checkpoints[:-1] + checkpoints[1:]) / 2)
    return checkpoints[:-1]


def exposure(study: Study) -> float:
    """The expected weight of one record's gradient in one round's change to the model.

    A step draws it with probability q and weights it by lr / (q n), and its site has weight n / N.
    Using the expectation keeps batch membership secret.
    """
    return study.training.learning_rate * study.training.local_steps / study.records


@dataclass(frozen=True)
class Scores:
    """One entry per record. `products` has the values, or the features for a secure product."""

    products: Array
    feature_norms: Array
    suspicion: Array
    finite: Array

    @classmethod
    def join(cls, blocks: Sequence["Scores"], *, keep: int) -> "Scores":
        """The first `keep` records of consecutive blocks."""
        columns = zip(*(vars(block).values() for block in blocks), strict=True)
        return cls(*(np.concatenate(column)[:keep] for column in columns))


@dataclass(frozen=True)
class Features:
    """A site's side of the product. `centres` is (rounds, parameters)."""

    model: nn.Module
    centres: Array
    weight: float
    clip: float
    self_influence: bool

    def score(self, inputs: Array, labels: Array, direction: Array | None = None) -> Scores:
        """Score a block against `direction`, or without one write its features out."""
        squared_norms, suspicion = torch.zeros(2, len(labels), dtype=torch.float64)
        finite = torch.ones(len(labels), dtype=torch.bool)
        products = []
        for index, gradients in enumerate(self._gradients(inputs, labels)):
            features = gradients.scaled(self.weight * (self.clip / gradients.norms).clamp(max=1))
            squared_norms += features.norms**2
            finite &= gradients.finite
            if self.self_influence:
                suspicion += self.weight * gradients.norms**2
            else:
                # Round t has weight in proportion to t: an early model knows little of any label.
                suspicion += gradients.losses * (index + 1) / math.comb(len(self.centres) + 1, 2)
            if direction is None:
                products.append(features.dense())
            else:
                products.append(
                    features.dot(torch.tensor(direction[index : index + 1], dtype=torch.float32))
                )
        joined = torch.cat(products, dim=1)
        return Scores(
            products=(joined if direction is None else joined.sum(dim=1)).numpy(),
            feature_norms=squared_norms.sqrt().numpy(),
            suspicion=suspicion.numpy(),
            finite=finite.numpy(),
        )

    def _gradients(self, inputs: Array, labels: Array) -> Iterator[RecordGradients]:
        block = torch.tensor(inputs), torch.tensor(labels)
        for centre in self.centres:
            yield record_gradients(self.model, torch.tensor(centre), *block)


def site_features(study: Study, model: nn.Module, centres: Array) -> Features:
    return Features(
        model,
        centres,
        weight=exposure(study),
        clip=study.training.clip,
        self_influence=study.valuation.suspicion == "self_influence",
    )
