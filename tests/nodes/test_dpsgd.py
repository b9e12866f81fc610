import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import autograd, clipped
from torch import nn

from fedassay.nodes import workers
from fedassay.nodes.dpsgd import train_round
from fedassay.secure.accounting import Cost
from fedassay.secure.mechanisms import Noise
from fedassay.secure.randomness import stream
from fedassay.study import Training
from fedassay.valuation.models import parameter_count

TRAINING = Training(learning_rate=0.5, clip=0.7)


def network(hidden=4):
    return nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, 2))


def case(seed, count=12):
    generator = np.random.default_rng(seed)
    start = generator.normal(size=parameter_count(network())).astype(np.float32)
    return (
        start,
        generator.normal(size=(count, 3)).astype(np.float32),
        generator.integers(0, 2, count),
    )


def source(cost):
    return Noise(cost, noise=stream(0, "noise"), sampling=stream(0, "sampling"))


def train(start, inputs, labels, noise, model=None):
    return train_round(
        model or network(), start, inputs, labels, training=TRAINING, declared=20, noise=noise
    )


@pytest.mark.parametrize("numbers_per_block", [1 << 21, 60])
def test_a_round_is_textbook_dp_sgd(monkeypatch, numbers_per_block):
    monkeypatch.setattr(workers, "_BLOCK_NUMBERS", numbers_per_block)
    (start, inputs, labels), cost = case(0), Cost(1.3, 0.6, 3)
    points, twin = [start.astype(float)], source(cost)
    for _ in range(3):
        batch = twin.sample(len(labels))
        gradients, _ = autograd(network(), points[-1], inputs[batch], labels[batch])
        total = twin.add(clipped(gradients, 0.7).sum(axis=0), sensitivity=0.7)
        points.append(points[-1] - 0.5 * total / (0.6 * 20))
    done = train(start, inputs, labels, source(cost))
    np.testing.assert_allclose(done.update, points[-1] - start, atol=1e-5)
    np.testing.assert_allclose(done.centre, np.mean(points[:-1], axis=0), atol=1e-5)


@given(st.integers(0, 1000), st.floats(width=32), st.sampled_from([1, 1e3, 1e18, 1e30]))
def test_no_record_or_checkpoint_moves_a_step_by_more_than_the_clip(seed, cell, scale):
    start, inputs, labels = case(seed)
    inputs[0, 0] = cell

    def summed(first):
        seen, noise = [], source(Cost(1))
        noise.add = lambda total, sensitivity: seen.append((total, sensitivity)) or total
        train(start * np.float32(scale), inputs[first:], labels[first:], noise)
        return seen[0]

    (including, sensitivity), (without, _) = summed(0), summed(1)
    assert np.linalg.norm(including - without) <= sensitivity * (1 + 1e-5)


def test_an_empty_batch_gets_the_full_noise():
    model, (_, inputs, labels) = network(2000), case(0)
    start = np.zeros(parameter_count(model), np.float32)
    done = train(start, inputs, labels, source(Cost(2, 1e-9, 4)), model)
    assert done.update.std() == pytest.approx(0.5 / (1e-9 * 20) * 2 * 0.7 * 4**0.5, rel=0.03)


def test_a_record_that_is_not_finite_counts_as_zero():
    start, inputs, labels = case(0)
    inputs[0] = np.nan
    done, without = (train(start, inputs[n:], labels[n:], source(Cost(1))) for n in (0, 1))
    assert (done.zeroed, without.zeroed) == (1, 0)
    np.testing.assert_allclose(done.update, without.update, atol=1e-6)
