"""A method is a site's features times a validator's direction.

    value_j = sum over rounds t of  weight * <clip(g_j(centre_t)), u_t>

`u_t` is the mean validation gradient, taken where the method says. `centre_t` is the mean of the
points at which the site took its steps in round t: for a quadratic loss, the gradient there is
exactly the mean of the gradients that it applied. For the same reason, a stretch of rounds can
be scored as one, at the mean of their points and with the sum of their weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedassay.arrays import Array
from fedassay.factories import own_model
from fedassay.sizing import parameter_count
from fedassay.study import Study
from fedassay.valuation.gradients import BLANK, Network
from fedassay.valuation.models import build_model
from fedassay.valuation.pieces import RecordGradients
from fedassay.valuation.sketch import Sketch
from fedassay.valuation.tasks import loss_of
from fedassay.valuation.vetting import vetted


def direction_points(study: Study, checkpoints: Array) -> Array:
    """Where the validation gradient is taken in each round, shape (rounds, parameters).

    The gradient at a round's midpoint is `g + H D / 2` up to second order in the step D, which
    gives In-run Shapley without a Hessian. TracIn and first order use the round's start.
    """
    if study.valuation.second_order:
        return np.asarray(checkpoints[:-1] / 2 + checkpoints[1:] / 2)
    return checkpoints[:-1]


def by_stretch(study: Study, by_round: Array, present: Array | None = None) -> Array:
    """The mean point of each stretch that is scored as one, over its `present` rounds if any."""
    if len(study.stretches) == len(by_round):
        return by_round
    kept = (
        [n for n in rounds if present is None or present[n]] or rounds for rounds in study.stretches
    )
    means = [by_round[rounds].mean(axis=0, dtype=np.float64) for rounds in kept]
    return np.array(means, dtype=np.float32)


def exposure(study: Study) -> float:
    """The expected weight of one record's gradient in one round's change to the model.

    A step draws it with probability q and weights it by lr / (q n), and its site has weight n / N.
    Using the expectation keeps batch membership secret.
    """
    return study.training.learning_rate * study.training.local_steps / study.units


@dataclass(frozen=True)
class Scorer:
    """A study's network on a party's device. Both sides of a product use the same one."""

    study: Study
    device: str = "cpu"

    def at(self, inputs: Array, labels: Array) -> Callable[[Array], RecordGradients]:
        """The block's gradients as a function of the point."""
        loss = loss_of(self.study.label)
        if self.study.model.factory:
            network = Network(
                own_model(self.study, self.device), loss, hooked=vetted(self.study).hooked
            )
        else:
            with torch.device("meta"):  # Every parameter comes from the point.
                network = Network(build_model(self.study), loss)
        block = self.tensor(inputs), self.tensor(labels)
        return lambda point: network.gradients(self.tensor(point), *block)

    def tensor(self, array: Array) -> torch.Tensor:
        return torch.tensor(array, device=self.device)  # A copy: Ray's arrays are shared.

    def sketched(self, gradients: RecordGradients, stretch: int) -> RecordGradients:
        valuation = self.study.valuation
        if valuation.sketch is None:
            return gradients
        return Sketch(valuation.sketch, valuation.sketch_seed).apply(gradients, stretch)

    def blank(self) -> RecordGradients:
        """A padding row's gradient, whose pieces have the shapes of any record's."""
        inputs = np.zeros((1, self.study.inputs), np.float32)
        point = np.zeros(parameter_count(self.study), np.float32)
        return Scorer(self.study).at(inputs, np.array([BLANK]))(point)

    def footprint(self) -> int:
        """About how many numbers one record takes up during one pass."""
        pieces = sum(piece.numbers for piece in self.blank().pieces) + 4 * (
            self.study.valuation.sketch or 0
        )
        if self.study.model.factory:
            return pieces + vetted(self.study).activations
        convolved = self.study.model.kind == "cnn" and self.study.image
        return pieces + (self.study.inputs * self.study.model.channels[0] if convolved else 0)


@dataclass(frozen=True)
class Scores:
    """One entry per record. `products` has the values, or what a secure product needs for them.

    `feature_norms` and `reach` scale the validator's noise and the sketch's error.
    """

    products: Any
    feature_norms: Array
    reach: Array
    suspicion: Array
    finite: Array

    @classmethod
    def join(cls, blocks: Sequence["Scores"], *, keep: int) -> "Scores":
        """The first `keep` records of consecutive blocks."""
        columns = zip(*(vars(block).values() for block in blocks), strict=True)
        return cls(*(np.concatenate(column)[:keep] for column in columns))


@dataclass(frozen=True)
class Features:
    """A site's side of the product: one centre, and the direction's length, per stretch.

    `present` says in which rounds the site's update was used. The others add nothing to a value.
    """

    scorer: Scorer
    centres: Array
    present: Array
    direction_norms: Array

    def score(
        self, inputs: Array, labels: Array, combine: Callable[[Iterator[RecordGradients]], Any]
    ) -> Scores:
        """Hand a block's features, one stretch at a time, to `combine`."""
        scorer, study = self.scorer, self.scorer.study
        squared_norms, squared_reach, suspicion, broken = scorer.tensor(np.zeros((4, len(labels))))
        gradients_at = scorer.at(inputs, labels)

        def features() -> Iterator[RecordGradients]:
            for index, rounds in enumerate(study.stretches):
                gradients, weight = gradients_at(self.centres[index]), exposure(study) * len(rounds)
                if study.valuation.suspicion == "self_influence":
                    suspicion.add_(weight * gradients.norms**2)
                else:  # Round t has weight in proportion to t: an early model knows little.
                    share = (sum(rounds) + len(rounds)) / sum(range(study.training.rounds + 1))
                    suspicion.add_(share * gradients.losses)
                clipped = gradients.clipped(
                    study.training.clip, weight * float(self.present[rounds].mean())
                )
                sketched = scorer.sketched(clipped, index)
                squared_reach.add_((clipped.norms * float(self.direction_norms[index])) ** 2)
                squared_norms.add_(sketched.norms**2)
                broken.add_(~sketched.finite)
                yield sketched

        products = combine(features())
        columns = squared_norms.sqrt(), squared_reach.sqrt(), suspicion, broken == 0
        return Scores(products, *(column.cpu().numpy() for column in columns))

    def against(self, direction: Array, inputs: Array, labels: Array) -> Scores:
        """Score a block against a direction that the site holds."""

        def values(features: Iterator[RecordGradients]) -> Array:
            pairs = zip(features, direction, strict=True)
            products = [each.dot(self.scorer.tensor(part[None]).float()) for each, part in pairs]
            return torch.cat(products, dim=1).sum(dim=1).cpu().numpy()

        return self.score(inputs, labels, values)
