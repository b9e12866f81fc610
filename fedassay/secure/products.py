"""A site's rows times the validator's vector, opened to the site alone.

Each input enters as the shares (x, 0), and CrypTen multiplies them with a Beaver triple. The
validator receives only the site's shares of the masked inputs, which are uniform. The site
receives the same from the validator, and then the share that completes the product.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import Array
from fedassay.secure import fixed_point
from fedassay.secure.channel import Channel
from fedassay.secure.crypten_bridge import computation, shared
from fedassay.secure.triples import SITE, TripleSource, agree_session


@contextmanager
def session(peer: Channel, dealer: Channel, *, rank: int, site: int) -> Iterator[None]:
    """A run of products between two parties, with masks that were never used before."""
    triples = TripleSource(dealer, rank, site, agree_session(peer, rank))
    with computation(peer, triples):
        yield
    triples.finish()


def multiply_rows(rows: Array) -> NDArray[np.float64]:
    """The site's side: each row's inner product with the validator's encoded vector.

    The rows' scales never leave the site. The caller multiplies by the vector's unit.
    """
    encoded, units = fixed_point.encode(rows)
    product = shared(encoded).matmul(shared(np.zeros(rows.shape[1], np.int64)))
    return np.asarray(product.reveal(dst=SITE).numpy() * units)


def supply_vector(encoded: NDArray[np.int64], rows: int) -> None:
    """The validator's side of `multiply_rows`, for an agreed number of rows. It learns nothing."""
    shared(np.zeros((rows, len(encoded)), np.int64)).matmul(shared(encoded)).reveal(dst=SITE)
