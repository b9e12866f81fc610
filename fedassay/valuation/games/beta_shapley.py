"""Beta Shapley: a subset of k others weighs `B(k + beta, n-1-k + alpha) / B(alpha, beta)`.

A large `alpha` favours small subsets, where one record's effect is clearest. (1, 1) is Shapley.
"""

import numpy as np
from scipy.special import betaln, softmax

from fedassay.valuation.games import semivalues
from fedassay.valuation.games.core import Game, Plan

SAMPLERS = ("roulette", "exact", "permutation")


def beta_shapley(
    game: Game, sampler: str, seed: int, *, alpha: float = 16.0, beta: float = 1.0
) -> Plan:
    inside = np.arange(game.players)
    outside = inside[::-1]
    # The second term is the logarithm of the number of such subsets, up to a constant.
    sizes = softmax(betaln(inside + beta, outside + alpha) - betaln(inside + 1, outside + 1))
    if sampler == "exact":
        return semivalues.exact(game, sizes)
    if sampler == "permutation":
        return semivalues.by_permutations(game, sizes, seed)
    return semivalues.by_roulette(game, sizes, seed)
