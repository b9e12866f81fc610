"""The conversation in which a site gets its values from the validator. The site always dials.

site       -> validator   protocol version, hash of the checkpoints and of who was present
validator  -> site        whether it holds a direction for that trajectory
validator  -> site        the noise's deviation, the count's relative error, and the
                          noised direction's length at each scored checkpoint
then, under `noise` and `public`:
validator  -> site        the direction
or under `mpc`:
validator  -> site        the direction's scale, and the direction under a mask
both                      one secure product for each block of the site's declared rows
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedassay.arrays import Array, Arrays
from fedassay.errors import ProtocolError, RefusedError
from fedassay.nodes.node import Node
from fedassay.nodes.operands import Operands
from fedassay.nodes.workers import BLOCK_NUMBERS, block_sizes, cut
from fedassay.secure import products
from fedassay.secure.channel import Channel, Endpoint, dial
from fedassay.secure.masks import GREETING, SITE, VALIDATOR
from fedassay.sizing import direction_shape, parameter_count
from fedassay.study import Study
from fedassay.valuation.methods import Features, Scores, by_stretch
from fedassay.valuation.sketch import VARIANCE_FACTOR

_VERSION = 1
_GREETING_BYTES = 33
_LARGEST_UNKNOWN = 1 << 29


@dataclass(frozen=True)
class Valued:
    """A site's scores, by their columns in `values.csv`."""

    columns: Arrays
    finite: Array
    count_error: float


def direction_norms(released: Arrays) -> Array:
    """The direction's length at each scored checkpoint, estimated from its noised release.

    Noise adds sd^2 per entry to a squared length. What is left after taking that away is itself
    uncertain, so the estimate never goes below its own deviation.
    """
    entries, variance = released["mean"].shape[1], released["sd"] ** 2
    squared = (released["mean"] ** 2).sum(axis=1) - entries * variance
    return np.asarray(np.sqrt(np.maximum(squared, math.sqrt(2 * entries) * variance)))


def serve_site(validator: Node, channel: Channel) -> None:
    """The validator's side. It reads the stored direction from its ledger, and no record."""
    greeting = channel.receive(np.uint8, (_GREETING_BYTES,)).tobytes()
    try:
        if greeting[0] != _VERSION:
            raise RefusedError(f"{channel.peer} speaks protocol {greeting[0]}, not {_VERSION}.")
        if greeting[1:].hex() == validator.roster.study:  # From `greet`.
            channel.send(np.array(True))
            return
        released = validator.directing.repeat("direction", greeting[1:])
    except RefusedError:
        channel.send(np.array(False))
        raise
    channel.send(np.array(True))
    channel.send(np.array([released["sd"], released["count_error"], *direction_norms(released)]))
    if validator.study.validation.protection != "mpc":
        channel.send(released["mean"])
        return
    operands = Operands.of(validator.scorer)
    matrices, scale = operands.encode_direction(released["mean"])
    channel.send(np.array([scale]))
    with _session(validator, channel, VALIDATOR, site=channel.peer) as session:
        direction = session.direction(operands.terms, matrices)
        for rows in _secure_blocks(validator, operands, site=channel.peer):
            session.products(operands.terms, direction, rows, None)


def greet(site: Node, name: str, validator: Endpoint) -> None:
    """Check that the validator and the site's dealer can be reached, and serve this study."""
    study = bytes.fromhex(site.roster.study)
    greetings = {validator: np.frombuffer(bytes([_VERSION]) + study, np.uint8)}
    if name in site.dealers:
        greetings[site.dealers[name]] = np.append(np.frombuffer(study, np.int64), GREETING)
    for peer, greeting in greetings.items():
        with dial(peer, site.identity, patience=site.study.federation.frame_timeout) as channel:
            channel.send(greeting)
            if not channel.receive(np.uint8, ()):
                raise RefusedError(f"This site found that {peer.name} is serving another study.")


def request_values(
    site: Node, name: str, validator: Endpoint, centres: Array, present: Array, trajectory: bytes
) -> Valued:
    """The site's side. `centres` and `present` are by round. `trajectory` is the run's hash."""
    records, centres = site.records, by_stretch(site.study, centres, present)
    with dial(validator, site.identity, patience=site.study.federation.frame_timeout) as channel:
        channel.send(np.frombuffer(bytes([_VERSION]) + trajectory, np.uint8))
        if not channel.receive(np.uint8, ()):
            raise RefusedError(
                "The validator holds no direction for the trajectory that this site was shown."
            )
        sd, count_error, *norms = _numbers(channel, (2 + len(centres),))
        features = Features(site.scorer, centres, present, np.array(norms))
        if site.study.validation.protection == "mpc":
            parts = list(_score_securely(site, name, channel, features))
        else:
            work = partial(features.against, _numbers(channel, direction_shape(site.study)))
            sizes = block_sizes(site.party.records, site.scorer.footprint(), fixed=site.parameters)
            parts = list(site.workers(work, cut(records.inputs, records.labels, sizes)))
    scores = Scores.join(parts, keep=len(records.labels))
    columns = {
        "value": scores.products,
        # The direction's noise acts along the record's features, and the count's scales the value.
        "value_sd": np.hypot(sd * scores.feature_norms, count_error * scores.products),
        "suspicion": scores.suspicion,
    }
    if width := site.study.valuation.sketch:
        columns["sketch_sd"] = scores.reach * math.sqrt(VARIANCE_FACTOR / width)
    if records.shares is not None:  # A record had only its share of its patient's weight.
        columns = {
            name: x * (1 if name == "suspicion" else records.shares) for name, x in columns.items()
        }
    if site.study.label.weights:  # A label is no less suspect for being in a common class.
        power = 1 if site.study.valuation.suspicion == "loss" else 2
        columns["suspicion"] /= np.array(site.study.label.class_weights)[records.labels] ** power
    return Valued(columns, scores.finite & np.isfinite(columns["value_sd"]), float(count_error))


def _score_securely(
    site: Node, name: str, channel: Channel, features: Features
) -> Iterator[Scores]:
    operands, (scale,) = Operands.of(site.scorer), _numbers(channel, (1,))
    blocks = cut(
        site.records.inputs, site.records.labels, _secure_blocks(site, operands, site=name)
    )
    with _session(site, channel, SITE, site=name) as session:
        direction = session.direction(operands.terms, None)
        for part in site.workers(partial(features.score, combine=operands.encode_block), blocks):
            block, units = part.products
            opened = session.products(operands.terms, direction, len(units), block)
            yield replace(part, products=opened * units * scale)


def _secure_blocks(node: Node, operands: Operands, *, site: str) -> list[int]:
    numbers = max(operands.words_per_row // 2, node.scorer.footprint())
    return block_sizes(node.study.sites[site].records, numbers, fixed=node.parameters)


def largest_operand(study: Study) -> int:
    """A bound on the words in any one array of the study's secure products."""
    if study.model.factory:  # The dealer imports no model, so it cannot know the size.
        return _LARGEST_UNKNOWN
    direction = math.prod(direction_shape(study))
    return 2 * max(BLOCK_NUMBERS, parameter_count(study), direction)


@contextmanager
def _session(node: Node, peer: Channel, rank: int, *, site: str) -> Iterator[products.Session]:
    if site not in node.dealers:
        raise RefusedError("Protection `mpc` needs a dealer, and none is configured.")
    number = list(node.study.sites).index(site)
    with (
        dial(
            node.dealers[site], node.identity, patience=node.study.federation.frame_timeout
        ) as dealer,
        products.session(peer, dealer, rank=rank, site=number) as session,
    ):
        yield session


def _numbers(validator: Channel, shape: tuple[int, ...]) -> Array:
    if not np.isfinite(array := validator.receive(np.float64, shape)).all():
        raise ProtocolError("The validator sent a number that is not finite.")
    return array
