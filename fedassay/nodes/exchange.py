"""The conversation in which a site gets its values from the validator. The site always dials.

site       -> validator   protocol version, hash of the checkpoints
validator  -> site        whether it holds a direction for those checkpoints
validator  -> site        the noise's deviation, the count's relative error, the unit
then, under `noise` and `public`:
validator  -> site        the direction
or under `mpc`, for each block of the site's declared rows:
both                      one secure product
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedassay.arrays import Array
from fedassay.errors import ProtocolError, RefusedError
from fedassay.nodes.node import Node
from fedassay.nodes.workers import block_sizes, cut
from fedassay.secure import fixed_point, products
from fedassay.secure.channel import Channel, Endpoint, dial
from fedassay.secure.identity import Identity
from fedassay.secure.triples import SITE, VALIDATOR
from fedassay.valuation.methods import Features, Scores

_VERSION = 1
_GREETING_BYTES = 33


@dataclass(frozen=True)
class Links:
    """A party's own identity, and the dealer that it dials under `mpc`."""

    identity: Identity
    dealer: Endpoint | None


@dataclass(frozen=True)
class Valued:
    """A site's scores, with the spread of each value that the validator's noise causes."""

    values: Array
    sds: Array
    suspicion: Array
    finite: Array
    count_error: float


def serve_site(validator: Node, links: Links, channel: Channel) -> None:
    """The validator's side. It reads the stored direction from its ledger, and no record."""
    greeting = channel.receive(np.uint8, (_GREETING_BYTES,)).tobytes()
    try:
        if greeting[0] != _VERSION:
            raise RefusedError(f"{channel.peer} speaks protocol {greeting[0]}, not {_VERSION}.")
        released = validator.gate.repeat("direction", greeting[1:])
    except RefusedError:
        channel.send(np.array(False))
        raise
    channel.send(np.array(True))
    encoded, units = fixed_point.encode(released["mean"].reshape(1, -1))
    channel.send(np.array([released["sd"], released["count_error"], units[0]]))
    if validator.study.validation.protection != "mpc":
        channel.send(released["mean"])
        return
    with _session(validator, links, channel, VALIDATOR, site=channel.peer):
        for rows in block_sizes(validator.study.sites[channel.peer].records, encoded.size):
            products.supply_vector(encoded[0], rows)


def request_values(
    site: Node, name: str, links: Links, validator: Endpoint, features: Features, checkpoints: bytes
) -> Valued:
    """The site's side. `checkpoints` is the hash of the trajectory that the site trained on."""
    records, declared = site.records, site.party.records
    with dial(validator, links.identity) as channel:
        channel.send(np.frombuffer(bytes([_VERSION]) + checkpoints, np.uint8))
        if not channel.receive(np.uint8, ()):
            raise RefusedError(
                "The validator holds no direction for the checkpoints this site saw."
            )
        sd, count_error, unit = _finite(channel.receive(np.float64, (3,)))
        if site.study.validation.protection == "mpc":
            blocks = cut(
                records.inputs, records.labels, block_sizes(declared, features.centres.size)
            )
            with _session(site, links, channel, SITE, site=name):
                parts = [
                    replace(part, products=unit * products.multiply_rows(part.products))
                    for part in site.workers(features.score, blocks)
                ]
        else:
            direction = _finite(channel.receive(np.float64, features.centres.shape))
            blocks = cut(records.inputs, records.labels, block_sizes(declared, site.study.inputs))
            parts = list(site.workers(partial(features.score, direction=direction), blocks))
    scores = Scores.join(parts, keep=len(records.labels))
    # The direction's noise acts along the record's features, and the count's scales the value.
    sds = np.hypot(sd * scores.feature_norms, count_error * scores.products)
    return Valued(
        scores.products, sds, scores.suspicion, scores.finite & np.isfinite(sds), float(count_error)
    )


@contextmanager
def _session(node: Node, links: Links, peer: Channel, rank: int, *, site: str) -> Iterator[None]:
    if links.dealer is None:
        raise RefusedError("Protection `mpc` needs a dealer, and none is configured.")
    number = list(node.study.sites).index(site)
    with (
        dial(links.dealer, links.identity) as dealer,
        products.session(peer, dealer, rank=rank, site=number),
    ):
        yield


def _finite(array: Array) -> Array:
    if not np.isfinite(array).all():
        raise ProtocolError("The validator sent a number that is not finite.")
    return array
