"""The two parties that listen: the validator and the dealer."""

import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial

from fedassay.nodes.exchange import Links, serve_site
from fedassay.nodes.node import Node
from fedassay.secure.channel import Endpoint, listen
from fedassay.secure.identity import Identity
from fedassay.secure.masks import deal
from fedassay.secure.randomness import KEY_BYTES

_VALIDATOR = "(the validator)"  # No site's name can start with a bracket.


def validator_endpoint(
    validator: Node, links: Links, sites: Mapping[str, bytes]
) -> AbstractContextManager[Endpoint]:
    """Serve the released direction to the sites, given by name and certificate."""
    peers = {certificate: name for name, certificate in sites.items()}
    return listen("the validator", links.identity, peers, partial(serve_site, validator, links))


def dealer_endpoint(
    identity: Identity, validator: bytes, sites: Mapping[str, bytes], *, largest: int
) -> AbstractContextManager[Endpoint]:
    """Serve masks of at most `largest` words. `sites` is in the study's order.

    The secret comes from the operating system even in a seeded run: masks cancel exactly, so
    results repeat without them, and no mask can ever be used twice.
    """
    secret = secrets.token_bytes(KEY_BYTES)
    numbers = {name: number for number, name in enumerate(sites)}
    peers = {certificate: name for name, certificate in {**sites, _VALIDATOR: validator}.items()}
    return listen(
        "the dealer",
        identity,
        peers,
        lambda channel: deal(channel, secret, numbers.get(channel.peer), largest=largest),
    )
