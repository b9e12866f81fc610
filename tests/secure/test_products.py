import datetime
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import looks_uniform

from fedassay.errors import ProtocolError
from fedassay.nodes.endpoints import dealer_endpoint
from fedassay.secure import crypten_bridge, fixed_point, products
from fedassay.secure.channel import dial, listen
from fedassay.secure.identity import create_identity
from fedassay.secure.triples import SITE, VALIDATOR, TripleSource


@pytest.fixture
def parties(tmp_path):
    lifetime = datetime.timedelta(hours=1)
    site, other, validator, dealer = (
        create_identity(tmp_path / n, lifetime=lifetime) for n in "sovd"
    )
    sites = {"site": site.certificate, "other": other.certificate}
    with dealer_endpoint(dealer, validator.certificate, sites) as endpoint:
        yield SimpleNamespace(site=site, other=other, validator=validator, dealer=endpoint)


@contextmanager
def session(parties, channel, rank):
    """A session that yields every frame received from the other party."""
    frames, receive = [], channel.receive

    def recording(*agreed):
        array = receive(*agreed)
        frames.append(array.copy())
        return array

    channel.receive = recording
    identity = parties.site if rank == SITE else parties.validator
    with (
        dial(parties.dealer, identity) as dealer,
        products.session(channel, dealer, rank=rank, site=0),
    ):
        yield frames


def multiply(parties, rows, vector):
    """The product, and what the site and the validator each received."""
    (encoded,), (unit,) = fixed_point.encode(vector[None])
    served = queue.Queue()

    def serve(channel):
        with session(parties, channel, VALIDATOR) as frames:
            products.supply_vector(encoded, len(rows))
        served.put(frames)

    with (
        listen("validator", parties.validator, {parties.site.certificate: "site"}, serve) as at,
        dial(at, parties.site) as channel,
        session(parties, channel, SITE) as frames,
    ):
        product = products.multiply_rows(rows) * unit
    return product, frames, served.get(timeout=60)


def test_products_are_exact_at_any_scale_and_in_parallel(parties):
    def error(seed):
        generator = np.random.default_rng(seed)
        vector = generator.normal(size=300) * 10.0 ** generator.integers(-9, 9)
        rows = np.vstack([generator.normal(size=(40, 300)), vector, -vector])
        rows *= 10.0 ** generator.integers(-12, 12, (42, 1))
        scale = np.linalg.norm(rows, axis=1) * np.linalg.norm(vector)
        return np.max(abs(multiply(parties, rows, vector)[0] - rows @ vector) / scale)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, range(8))) < 1e-8


@pytest.mark.parametrize("fill", [0.0, 1.0, -3e9])
def test_what_each_party_receives_is_uniform_whatever_the_others_input(parties, fill):
    for shape in ((3000, 2), (2, 3000)):  # So that every kind of frame is long in one of them.
        rows, vector = np.full(shape, fill), np.full(shape[1], fill)
        _, at_site, at_validator = multiply(parties, rows, vector)
        assert [frame.shape for frame in at_validator] == [(4,), shape, shape[1:]]
        assert [frame.shape for frame in at_site] == [(4,), shape, shape[1:], shape[:1]]
        assert all(looks_uniform(frame) for frame in at_site + at_validator if frame.size > 1000)
        # With both shares in hand, each party sees the other's input under a mask.
        for mine, theirs in zip(at_site[1:3], at_validator[1:], strict=True):
            assert mine.size < 1000 or looks_uniform(mine + theirs)
    assert not looks_uniform(fixed_point.encode(np.random.default_rng(0).normal(size=(2, 3000)))[0])


def test_a_repeated_product_takes_fresh_masks(parties):
    first, second = (multiply(parties, np.ones((5, 7)), np.ones(7)) for _ in range(2))
    assert np.array_equal(first[0], second[0])
    for one, other in zip(first[1] + first[2], second[1] + second[2], strict=True):
        assert not np.intersect1d(one, other).size


def test_the_dealer_gives_no_one_anothers_masks(parties):
    def take(identity, rank, site, rows=3):
        with dial(parties.dealer, identity) as channel:
            source = TripleSource(channel, rank, site, np.arange(4))
            triple = source.take(rows, 5)
            source.finish()
        return triple

    ours, theirs = take(parties.site, SITE, 0), take(parties.validator, VALIDATOR, 0)
    a, b, c = map(np.add, ours, theirs)
    assert np.array_equal(a @ b, c)
    for unrelated in (theirs, take(parties.other, SITE, 1), take(parties.site, SITE, 0, rows=4)):
        assert not np.intersect1d(ours[0], unrelated[0]).size
    with pytest.raises(ProtocolError):
        take(parties.other, SITE, 0)
    with pytest.raises(ProtocolError):
        take(parties.site, SITE, 0, rows=1 << 40)


def test_crypten_runs_beaver_on_our_parts_and_never_seeds_its_own(parties, monkeypatch):
    crypten, calls = crypten_bridge.crypten, []
    beaver = crypten.mpc.primitives.beaver.matmul
    monkeypatch.setattr(
        crypten.mpc.primitives.beaver, "matmul", lambda *xy: calls.append(1) or beaver(*xy)
    )
    multiply(parties, np.ones((2, 2)), np.ones(2))
    assert len(calls) == 2
    assert not any(crypten.generators.values())
    assert not crypten.is_initialized()


@given(arrays(np.float64, (2, 9), elements=st.floats(-1e100, 1e100)))
def test_fixed_point_never_wraps_and_keeps_nine_digits(rows):
    encoded, units = fixed_point.encode(rows)
    assert all(sum(int(word) ** 2 for word in row) < 2**61 for row in encoded)
    assert (abs(encoded * units[:, None] - rows) <= 0.501 * units[:, None]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_fixed_point_refuses_what_would_wrap(bad):
    with pytest.raises(ValueError, match="finite"):
        fixed_point.encode(np.array([[1, bad]]))
