import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedassay import RefusedError
from fedassay.secure.accounting import Cost
from fedassay.secure.mechanisms import (
    QUANTILE_STEPS,
    Noise,
    clipped_sum,
    noised_count,
    noised_quantile,
)
from fedassay.secure.randomness import stream


def noise(*cost, seed=0):
    return Noise(Cost(*cost), noise=stream(seed, "noise"), sampling=stream(seed, "sampling"))


@given(arrays(np.float64, (6, 3), elements=st.floats()), st.floats(1e-4, 1e4))
def test_no_row_moves_a_clipped_sum_by_more_than_the_clip(rows, clip):
    assert np.linalg.norm(clipped_sum(rows, clip) - clipped_sum(rows[1:], clip)) <= clip * (
        1 + 1e-9
    )


def test_clipping_leaves_short_rows_alone():
    assert clipped_sum(np.array([[0.3, 0.4], [30, 40], [0, 0]]), 1) == pytest.approx([0.9, 1.2])


@given(
    arrays(np.float64, 30, elements=st.floats(min_value=0) | st.just(math.nan)),
    st.floats(1, 1e6),
    st.integers(0, 2**QUANTILE_STEPS),
)
def test_no_patient_moves_a_vote_by_more_than_its_sensitivity(norms, count, turns):
    def votes(norms):
        """The sums that are noised when the search is steered down a given path."""
        seen, steered = [], noise(3, 1, QUANTILE_STEPS)

        def add(total, *, sensitivity):
            seen.append((total, sensitivity))
            return 1 if turns >> len(seen) & 1 else -1

        steered.add = add
        noised_quantile(norms, steered, quantile=0.85, count=count)
        return np.array(seen).T

    (including, sensitivity), (without, _) = votes(norms), votes(norms[1:])
    assert len(including) == QUANTILE_STEPS
    assert (abs(including - without) <= sensitivity + 1e-12).all()


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_the_quantile_is_found_at_any_scale(scale):
    norms = scale * np.random.default_rng(0).lognormal(size=5000)
    found = noised_quantile(norms, noise(50, 1, QUANTILE_STEPS), quantile=0.85, count=5000)
    assert 0.82 < (norms <= found).mean() < 0.88


def test_a_small_set_never_gets_a_wild_clip():
    norms = np.random.default_rng(0).uniform(1, 3, 300)
    found = [
        noised_quantile(norms, noise(50, 1, QUANTILE_STEPS, seed=seed), quantile=0.85, count=300)
        for seed in range(300)
    ]
    assert 1 < min(found) < max(found) < 4


def test_a_count_is_noised_and_stays_in_its_public_bounds():
    counts = [noised_count(50, noise(30, seed=seed), most=70) for seed in range(200)]
    assert (min(counts), max(counts)) == (1, 70)
    assert 40 < np.median(counts) < 60


def test_noise_has_the_charged_deviation():
    assert noise(2).add(np.zeros(100_000), sensitivity=3).std() == pytest.approx(6, rel=0.01)


def test_sampling_is_poisson_at_the_charged_rate():
    source = noise(1, 0.3, 1)
    sizes = np.array([len(source.sample(100)) for _ in range(3000)])
    assert (sizes.mean(), sizes.var()) == pytest.approx((30, 21), rel=0.08)


def test_noise_cannot_be_drawn_beyond_the_charge():
    source = noise(1, 0.5, 2)
    source.sample(5)
    source.add(0, sensitivity=1)
    with pytest.raises(RefusedError, match="fresh sample"):
        source.add(0, sensitivity=1)
    source.sample(5)
    for sensitivity in (0, math.inf, math.nan):
        with pytest.raises(RefusedError, match="sensitivity"):
            source.add(0, sensitivity=sensitivity)
    source.add(0, sensitivity=1)
    source.sample(5)
    with pytest.raises(RefusedError, match="more noised sums"):
        source.add(0, sensitivity=1)


def test_the_last_digits_do_not_show_what_the_noise_was_added_to():
    def last_digits(exact):
        noise = Noise(Cost(4.0), noise=stream(0, "digits"), sampling=stream(0, "none"))
        return noise.add(np.full(5000, exact), sensitivity=1) * 2.0**30 % 1

    assert not any(last_digits(exact).any() for exact in (0, 1, 0.3))
