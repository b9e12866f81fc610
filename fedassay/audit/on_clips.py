"""Whoever is told a privately chosen clip tests whether a patient had a vote in it.

The worst case is a canary with a huge norm, among patients whose votes all but cancel at every
step of the bisection. The clip shows each step's turn, and the canary pushes every one upwards.
"""

import math
from collections.abc import Iterator

import numpy as np

from fedassay.arrays import Array, Arrays
from fedassay.audit.findings import Finding, membership
from fedassay.audit.stand_ins import EPSILON, gates_for
from fedassay.secure.ledger import Budget, shared_plan
from fedassay.secure.mechanisms import (
    CLIP_QUANTILE,
    QUANTILE_RANGE,
    QUANTILE_STEPS,
    Noise,
    noised_quantile,
)

_WITHOUT_NOISE, _CROWD, _DELTA = 200, 500, 1e-5


def attacks(trials: int, seed: int | None) -> Iterator[Finding]:
    """One choice gets the whole budget here. In a real plan it has a small share."""
    crowd = np.where(np.arange(_CROWD + 1) <= CLIP_QUANTILE * _CROWD, 0, math.inf)
    for epsilon, count in ((math.inf, min(trials, _WITHOUT_NOISE)), (EPSILON, trials)):
        budget = Budget(epsilon, _DELTA)
        scores = (_upturns(x, budget, count, seed) for x in (crowd, np.append(crowd, math.inf)))
        yield membership("clip_membership", budget, *scores)


def _upturns(norms: Array, budget: Budget, trials: int, seed: int | None) -> Array:
    def choose(noise: Noise) -> Arrays:
        found = noised_quantile(norms, noise, quantile=CLIP_QUANTILE, count=_CROWD)
        return {"clip": np.array(found)}

    plan = shared_plan({"clip": (1, QUANTILE_STEPS)}, budget.epsilon, budget.delta)
    gates = gates_for(plan, budget.delta, seed, f"clip {len(norms)}")
    clips = np.array([next(gates).release("clip", b"", choose)["clip"] for _ in range(trials)])
    low, high = QUANTILE_RANGE
    places = np.rint(np.log(clips / low) / math.log(high / low) * 2**QUANTILE_STEPS) - 1
    return np.array([int(each).bit_count() for each in places], float)
