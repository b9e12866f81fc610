"""Real vectors as elements of the integers modulo 2^64.

Each vector is scaled to norm at most 1 and given 30 fractional bits. By Cauchy-Schwarz an inner
product of two then stays near 2^60, so it never wraps and needs no truncation, which in CrypTen
can fail. Its error is about 2^-30 times the product of the norms, whatever the length.
"""

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import Array

BITS = 30


def encode(rows: Array) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each row in fixed point, and the size of one unit in that row."""
    rows = np.asarray(rows, dtype=np.float64)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not np.isfinite(norms).all():
        raise ValueError("Only finite vectors can be put in fixed point.")
    units = np.maximum(norms, 1e-150) * 2.0**-BITS  # Below that, squares underflow.
    return np.rint(rows / units[:, None]).astype(np.int64), units
