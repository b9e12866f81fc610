import numpy as np

from fedassay.valuation.site_values import build_up, with_totals


def test_the_build_up_is_unbiased_and_has_the_stated_deviation():
    generator = np.random.default_rng(0)
    by_round = generator.normal(size=(1, 7, 1))
    curves, sds = build_up(with_totals(by_round)[0] + generator.normal(0, 0.3, (8, 40_000)), 0.3)
    np.testing.assert_allclose(curves.mean(axis=1), by_round.cumsum(), atol=0.01)
    np.testing.assert_allclose(curves.std(axis=1), sds, rtol=0.02)
    assert sds[-1] < 0.3
