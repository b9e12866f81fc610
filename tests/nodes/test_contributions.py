import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedassay.nodes.contributions import Contributions
from fedassay.valuation.models import parameter_count

MODEL = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 3))


@given(
    st.integers(0, 1000),
    st.floats(width=32),
    st.sampled_from([1, 30, 1e12, 1e37]),
    st.floats(1e-3, 10),
)
def test_no_patient_or_trajectory_moves_a_sum_by_more_than_its_clip(seed, cell, scale, clip):
    generator, size = np.random.default_rng(seed), parameter_count(MODEL)
    points, updates = (scale * generator.normal(size=shape) for shape in ((5, size), (5, 2, size)))
    inputs, labels = generator.normal(size=(8, 3)), generator.integers(0, 3, 8)
    inputs[0, 0] = cell
    including, without = (
        Contributions(MODEL, points, updates).sums(
            inputs[n:], labels[n:], direction_clip=clip, site_clip=2 * clip
        )
        for n in (0, 1)
    )
    assert np.linalg.norm(including[0] - without[0]) <= clip * (1 + 1e-9)
    assert np.linalg.norm(including[1] - without[1]) <= 2 * clip * (1 + 1e-9)


def test_a_large_patient_is_clipped_once_over_all_rounds():
    generator, size = np.random.default_rng(0), parameter_count(MODEL)
    contributions = Contributions(
        MODEL, generator.normal(size=(5, size)), generator.normal(size=(5, 2, size))
    )
    sums = contributions.sums(
        np.full((1, 3), 9.0), np.array([0]), direction_clip=0.1, site_clip=0.2
    )
    np.testing.assert_allclose([np.linalg.norm(total) for total in sums], [0.1, 0.2])
