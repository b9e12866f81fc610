"""Beaver triples from a dealer that holds no data and remembers nothing.

A triple is additive shares of a uniform matrix `a`, a uniform vector `b` and `c = a @ b`. The
dealer sends each party a 32-byte key that expands to its shares, and the site one correction
that makes the shares of `c` add up.

Keys are derived from the dealer's secret and the whole request, so another session, block or
shape gives unrelated masks. Both parties put a fresh nonce into the session: neither can make
the other use a mask twice.
"""

import hashlib
import hmac
import secrets
from dataclasses import dataclass

import numpy as np

from fedassay.arrays import Array
from fedassay.errors import ProtocolError
from fedassay.secure.channel import Channel
from fedassay.secure.randomness import KEY_BYTES, Stream

SITE, VALIDATOR = 0, 1
_LARGEST_MATRIX = 1 << 24
_REQUEST_WORDS = 8  # The session in four words, then the site, the block, its rows and its width.

Triple = tuple[Array, Array, Array]


def agree_session(peer: Channel, rank: int) -> Array:
    """Exchange nonces with the other party, and return a name that both know to be new."""
    nonces = {rank: np.frombuffer(secrets.token_bytes(KEY_BYTES), dtype=np.int64)}
    peer.send(nonces[rank])
    nonces[1 - rank] = peer.receive(np.int64, nonces[rank].shape)
    name = hashlib.sha256(nonces[SITE].tobytes() + nonces[VALIDATOR].tobytes()).digest()
    return np.frombuffer(name, dtype=np.int64)


@dataclass
class TripleSource:
    """One party's supply of triples in one session. `site` is the site's number in the study."""

    dealer: Channel
    rank: int
    site: int
    session: Array
    taken: int = 0

    def take(self, rows: int, width: int) -> Triple:
        """This party's shares of the next triple."""
        self.taken += 1
        self.dealer.send(np.array([*self.session, self.site, self.taken, rows, width], np.int64))
        a, b, c = _expand(self.dealer.receive(np.uint8, (KEY_BYTES,)).tobytes(), rows, width)
        if self.rank == SITE:
            c += self.dealer.receive(np.int64, c.shape)
        return a, b, c

    def finish(self) -> None:
        self.dealer.send(np.zeros(_REQUEST_WORDS, np.int64))


def deal(channel: Channel, secret: bytes, site: int | None) -> None:
    """Answer one party's requests: those of site number `site`, or the validator's for None."""
    while (request := channel.receive(np.int64, (_REQUEST_WORDS,))).any():
        for_site, _, rows, width = map(int, request[4:])
        if site is not None and for_site != site:
            raise ProtocolError(f"{channel.peer} asked for another site's masks.")
        if not (rows > 0 and width > 0 and rows * width <= _LARGEST_MATRIX):
            raise ProtocolError(f"{channel.peer} asked for a triple of {rows} by {width}.")
        keys = [
            hmac.digest(secret, bytes([rank]) + request.tobytes(), "sha256")
            for rank in (SITE, VALIDATOR)
        ]
        channel.send(np.frombuffer(keys[VALIDATOR if site is None else SITE], np.uint8))
        if site is not None:
            (a0, b0, c0), (a1, b1, c1) = (_expand(key, rows, width) for key in keys)
            channel.send(np.einsum("ij,j->i", a0 + a1, b0 + b1) - c0 - c1)


def _expand(key: bytes, rows: int, width: int) -> Triple:
    masks = Stream(key)
    return masks.ring((rows, width)), masks.ring((width,)), masks.ring((rows,))
