import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from fedassay.secure.accounting import Cost, calibrate, epsilon


def delta_by_integration(eps, multiplier, rate):
    """The hockey-stick divergence of one sampled sum, the worse of adding and removing."""
    x, step = np.linspace(-12 * multiplier, 12 * multiplier + 1, 400_001, retstep=True)
    without = norm.pdf(x, 0, multiplier)
    including = (1 - rate) * without + rate * norm.pdf(x, 1, multiplier)
    pairs = ((including, without), (without, including))
    return max(np.maximum(p - math.exp(eps) * q, 0).sum() * step for p, q in pairs)


@pytest.mark.parametrize(("multiplier", "rate"), [(3.73, 1), (0.6, 1), (1.0, 0.2), (0.7, 0.02)])
def test_epsilon_is_a_tight_upper_bound(multiplier, rate):
    eps = epsilon([Cost(multiplier, rate)], 1e-5)
    assert delta_by_integration(eps, multiplier, rate) <= 1.0001e-5
    assert delta_by_integration(0.98 * eps, multiplier, rate) > 1e-5


def test_composition_matches_simulated_privacy_loss():
    multiplier, rate, steps, delta = 1.5, 0.2, 30, 0.01
    eps = epsilon([Cost(multiplier, rate, 10)] * 3, delta)
    generator = np.random.default_rng(0)
    seen = generator.normal(0, multiplier, (200_000, steps)) + (
        generator.random((200_000, steps)) < rate
    )
    loss = np.log(1 - rate + rate * np.exp((2 * seen - 1) / (2 * multiplier**2))).sum(axis=1)
    assert 0.9 * delta < np.maximum(0, 1 - np.exp(eps - loss)).mean() < 1.03 * delta


@given(st.floats(1e-3, 1e4), st.floats(1e-30, 1e-3), st.integers(1, 1000))
def test_calibration_without_sampling(target, delta, steps):
    spent = epsilon([Cost(calibrate(target, delta, steps=steps), steps=steps)], delta)
    assert 0.99 * target <= spent <= target


@pytest.mark.parametrize(("target", "delta"), [(0.1, 1e-5), (4, 1e-5), (200, 1e-5), (1, 1e-14)])
def test_calibration_with_sampling(target, delta):
    multiplier = calibrate(target, delta, sample_rate=0.2, steps=12)
    assert 0.95 * target <= epsilon([Cost(multiplier, 0.2, 3)] * 4, delta) <= target


def test_no_release_is_free_and_no_noise_is_unbounded():
    assert epsilon([], 1e-5) == 0
    assert epsilon([Cost(5), Cost(calibrate(math.inf, 1e-5))], 1e-5) == math.inf
