"""CS-Shapley beside other values, by weighted accuracy drop on images that no method saw.

    python benchmarks/cs_shapley.py [--cifar FOLDER]

Two classes, in 32 principal components. Each sampled method gets the same number of samples.
"""

import argparse

import images
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from fedassay import value_by_game
from fedassay.evaluation import baselines, removal_curve, weighted_accuracy_drop

MODELS = {"logistic": LogisticRegression(), "svm": SVC()}
VALIDATION, TEST, COMPONENTS = 200, 1000, 32


def draw(data, classes, records, seed):
    random = np.random.default_rng(seed)

    def some(labelled, count):
        pixels, labels = labelled
        rows = random.permutation(np.flatnonzero(np.isin(labels, classes)))[:count]
        return pixels[rows].reshape(len(rows), -1) / 255, labels[rows]

    (x, y), test = some(data.train, records + VALIDATION), some(data.test, TEST)
    reduce = PCA(COMPONENTS, random_state=seed).fit(x).transform
    parts = [(x[:records], y[:records]), (x[records:], y[records:]), test]
    return [(reduce(pixels), labels) for pixels, labels in parts]


def losses(model, x, y):
    """The SVM has no probabilities, so both take the logistic loss of their margin."""
    margins = model.fit(x, y).decision_function(x) * np.where(y == model.classes_[1], 1, -1)
    return np.logaddexp(0, -margins)


def drops(model, train, validation, test, samples, seed):
    def game(method, **options):
        return value_by_game(
            train, validation, method, model=model, seed=seed, workers=1, **options
        )

    values = {
        "cs_shapley": game("cs_shapley", samples=samples),
        "truncated shapley": game("shapley", sampler="truncated", samples=samples),
        "beta_shapley": game("beta_shapley", samples=samples),
        "leave_one_out": game("leave_one_out"),
        **baselines(train, validation, losses=losses(model, *train), seed=seed),
    }
    removed = range(len(train[1]) // 2 + 1)
    return {
        name: weighted_accuracy_drop(
            removal_curve(each, model, train, test, removed=removed, seed=seed)
        )
        for name, each in values.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", help="a folder of CIFAR-10, in place of Fashion-MNIST")
    parser.add_argument("--classes", type=int, nargs=2, default=[0, 6])
    parser.add_argument("--records", type=int, default=150)
    parser.add_argument("--samples", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=8)
    given = parser.parse_args()
    data = images.load(given.cifar)
    print(f"{data.name}: {vars(given)}. Half of the records are removed.", flush=True)
    for name, model in MODELS.items():
        table = pd.DataFrame(
            drops(model, *draw(data, given.classes, given.records, seed), given.samples, seed)
            for seed in range(given.seeds)
        )
        lead = table.rsub(table.cs_shapley, axis=0)
        columns = {"drop": table.mean(), "se": table.sem()}
        columns |= {"cs_shapley's lead": lead.mean(), "paired se": lead.sem()}
        print(f"\n{name}\n{pd.DataFrame(columns).round(3)}", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
