import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import autograd, changed

from fedassay.valuation.gradients import record_gradients
from fedassay.valuation.metrics import measure
from fedassay.valuation.models import build_model, parameter_count

MODELS = [{}] + [
    {"kind": "mlp", "hidden": [5, 4], "activation": name}
    for name in ("relu", "tanh", "gelu", "sigmoid")
]


@pytest.mark.parametrize("settings", MODELS, ids=str)
def test_factors_agree_with_per_record_autograd(study, settings):
    model = build_model(changed(study, model=settings))
    generator = np.random.default_rng(0)
    point, *vectors = generator.normal(size=(3, parameter_count(model)))
    inputs, labels = generator.normal(size=(9, study.inputs)), generator.integers(0, 2, 9)
    found = record_gradients(model, *map(torch.tensor, (point, inputs, labels)))
    expected, losses = autograd(model, point, inputs, labels)
    scales = generator.random(9)
    np.testing.assert_allclose(found.dense(), expected, atol=1e-12)
    np.testing.assert_allclose(found.losses, losses)
    np.testing.assert_allclose(found.norms, np.linalg.norm(expected, axis=1))
    np.testing.assert_allclose(
        found.dot(torch.tensor(np.array(vectors))), expected @ np.array(vectors).T
    )
    np.testing.assert_allclose(
        found.scaled(torch.tensor(scales)).sum(), scales @ expected, atol=1e-12
    )


def test_a_record_that_is_not_finite_counts_as_zero_and_harms_no_other(study):
    model = build_model(study)
    point, inputs = torch.linspace(-1, 1, parameter_count(model)), torch.ones(4, study.inputs)
    inputs[1, 0], inputs[2, 0] = torch.nan, 1e30
    found = record_gradients(model, point, inputs, torch.zeros(4, dtype=torch.int64))
    assert found.finite.tolist() == [True, False, False, True]
    assert found.norms[0] > 0 == found.norms[1]
    torch.testing.assert_close(found.sum(), 2 * found.dense()[0])


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_agrees_with_scikit_learn_under_ties(classes):
    generator = np.random.default_rng(0)
    chances = generator.dirichlet(np.ones(classes), 6)[generator.integers(0, 6, 200)]
    labels = generator.integers(0, classes, 200)
    expected = roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert measure([np.log(chances)], labels)["auc"] == pytest.approx(expected)
