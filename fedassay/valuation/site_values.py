"""Site values: what one validation patient says of each site, and how to read the noised sum.

A patient's value of site k in round t is `-<g(point_t), applied update of k in t>`. Its vector
holds these and, for each site, their total. The total is repeated on purpose: summing noised
rounds would give it `sqrt(rounds)` times the noise.
"""

import numpy as np

from fedassay.arrays import Array


def with_totals(by_round: Array) -> Array:
    """(patients, rounds, sites) to (patients, rounds + 1, sites), with the totals last."""
    return np.concatenate([by_round, by_round.sum(axis=1, keepdims=True)], axis=1)


def build_up(noised: Array, sd: float) -> tuple[Array, Array]:
    """Each site's value after each round, (rounds, sites), and its deviation, (rounds,).

    `noised` is a mean of `with_totals` with independent noise of deviation `sd` on each entry.
    Least squares spreads the gap between the rounds and their total evenly over all T + 1
    entries, so the sum of the first t rounds has variance `sd^2 * t * (1 - t / (T + 1))`.
    """
    entries = len(noised)
    gap = noised[-1] - noised[:-1].sum(axis=0)
    done = np.arange(1, entries)
    return (noised[:-1] + gap / entries).cumsum(axis=0), sd * np.sqrt(done * (1 - done / entries))
