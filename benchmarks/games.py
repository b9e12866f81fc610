"""`value_by_game` beside pyDVL, which needs numpy 1 and so an environment of its own.

    python benchmarks/games.py PYDVL_PYTHON [knn] [shapley]

Both sides run warm, in one process and on one thread.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.naive_bayes import GaussianNB

from fedassay import value_by_game

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PLAYERS, SECONDS, SEEDS = 13, 1.0, 20


def ours(name, *arguments, **options):
    wall, cpu = time.perf_counter(), time.process_time()
    values = value_by_game(*arguments, workers=1, **options).value.to_numpy()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"name": f"fedassay {name}", "wall": wall, "cpu": cpu, "values": values}


def theirs(python, task, train, validation, *arguments, **more):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.npz")
        np.savez(path, x=train[0], y=train[1], points=validation[0], answers=validation[1], **more)
        script = Path(__file__).with_name("games_peer.py")
        printed = subprocess.check_output(
            [python, "-W", "ignore", script, task, path, *map(str, arguments)],
            env=os.environ | ONE_THREAD,
        )
    runs = map(json.loads, printed.splitlines())
    return [run | {"name": f"pyDVL {run['name']}"} for run in runs if run["name"] != "warm-up"]


def knn(python):
    for features in (50, 784):
        x, y = make_classification(10_500, features, n_informative=20, n_classes=10, random_state=0)
        data = (x[:10_000], y[:10_000]), (x[10_000:], y[10_000:])
        runs = [ours("knn", *data, k=5) for _ in range(4)][1:] + theirs(python, "knn", *data, 3)
        times = pd.DataFrame(runs).groupby("name")[["wall", "cpu"]].median()
        times.loc["ratio"] = times.loc["pyDVL knn"] / times.loc["fedassay knn"]
        gap = np.abs(runs[0]["values"] - runs[-1]["values"]).max()
        print(f"\n10,000 by 500 points, {features} features, largest difference {gap:.1e}")
        print(times.round(3))


def shapley(python):
    """Groups of both classes, since pyDVL has no rule for a subset of one class."""
    x, y = load_breast_cancer(return_X_y=True)
    random = np.random.default_rng(0)
    rows = np.stack([random.permutation(np.flatnonzero(y == c))[:200] for c in (0, 1)], 1).ravel()
    groups = np.arange(4 * PLAYERS) // 4
    data = [(x[part], y[part]) for part in (rows[: len(groups)], rows[200:])]
    game = {"model": GaussianNB(), "groups": groups}
    exact = ours("exact", *data, "shapley", sampler="exact", **game)["values"]
    runs = theirs(python, "shapley", *data, SEEDS, SECONDS, groups=groups) + [
        ours(sampler, *data, "shapley", sampler=sampler, seconds=SECONDS, seed=seed, **game)
        for sampler in ("roulette", "permutation")
        for seed in range(SEEDS)
    ]
    frame = pd.DataFrame(runs)
    frame["mse"] = [np.mean((values - exact) ** 2) for values in frame["values"]]
    # Without bias, this is the time that an error of 0.01 takes. It evens out a shared core.
    frame["cpu_to_0.01"] = frame.mse * frame.cpu / 0.01**2
    by_name = frame.groupby("name")
    table = by_name[["wall", "cpu", "cpu_to_0.01"]].mean()
    table["standard_error"] = by_name["cpu_to_0.01"].sem()
    table["rmse"] = by_name.mse.mean() ** 0.5
    table["rmse_of_mean"] = by_name["values"].apply(
        lambda each: np.mean((np.mean(list(each), axis=0) - exact) ** 2) ** 0.5
    )
    print(f"\nShapley values of {PLAYERS} groups against the exact ones, {SEEDS} seeds")
    print(table.round(4).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of an environment with pyDVL")
    parser.add_argument("parts", nargs="*", default=["knn", "shapley"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"knn": knn, "shapley": shapley}[part](arguments.python)
