"""Where each record sits in a batch, so that no record's gradient depends on another.

Matrix products round differently from one row position or batch size to the next, and a crafted
checkpoint can make a gradient consist of rounding alone. If removing one record shifted the rest,
it would change all of their gradients and move a clipped sum by many times its clip.

So a batch has a public number of seats, and records take them at random. The others' seats then
have the same distribution with or without any one record, whose seat is otherwise blank. This
asks nothing of the hardware except that a row's result not depend on the other rows' values.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedassay.secure.randomness import Stream

EMPTY = -1
_LOG_ODDS = 160 * math.log(2)


def seat(records: NDArray[np.intp], seats: int, stream: Stream) -> NDArray[np.intp]:
    """Each seat's record, or `EMPTY`. Every arrangement is equally likely."""
    taken = np.full(seats, EMPTY, np.intp)
    taken[stream.ring((seats,)).argsort()[: len(records)]] = records[:seats]
    return taken


def seats_for_sample(declared: int, rate: float) -> int:
    """Enough seats for a Poisson sample, except with probability 2^-160 (Bernstein's bound)."""
    mean, third = declared * rate, _LOG_ODDS / 3
    margin = third + math.sqrt(third**2 + 2 * _LOG_ODDS * mean * (1 - rate))
    return min(declared, math.ceil(mean + margin))
