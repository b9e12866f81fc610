import numpy as np
import pytest
from scipy.stats import kstest, norm
from support import looks_uniform

from fedassay.secure.randomness import Stream, stream


def test_the_stream_is_aes_256_of_a_counter():
    # AES-256 of the zero block under the zero key.
    assert Stream(bytes(32)).ring((2,)).tobytes().hex() == "dc95c078a2408989ad48a21492842087"


def test_draws_continue_one_sequence_across_calls_and_buffers():
    whole = stream(1).ring((100_003,))
    parts = stream(1)
    assert np.array_equal(whole, np.concatenate([parts.ring((n,)) for n in (1, 0, 70_001, 30_001)]))
    assert len(np.unique(whole)) == len(whole)
    assert looks_uniform(whole)


def test_distributions():
    assert kstest(stream(2).uniform((50_000,)), "uniform").pvalue > 1e-3
    normal = stream(3).normal((200_000,))
    assert kstest(normal, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (8192,), (8193,)])
def test_a_normal_draw_is_half_the_sum_of_four(shape):
    source = stream(4)
    expected = sum(norm.ppf(source.uniform(shape)) for _ in range(4)) / 2
    assert stream(4).normal(shape).shape == shape
    assert np.allclose(stream(4).normal(shape), expected, rtol=0, atol=1e-12)


def test_only_the_same_seed_and_context_repeat():
    keys = [(1, "a", 0), (1, "a", 1), (1, "b", 0), (2, "a", 0), (1, "a0"), (None, "a"), (None, "a")]
    assert len({stream(*key).ring((2,)).tobytes() for key in keys}) == len(keys)
    assert np.array_equal(stream(0, "a").ring((4,)), stream(0, "a").ring((4,)))
