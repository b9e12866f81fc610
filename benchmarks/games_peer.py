"""pyDVL's side of games.py, which runs this with the Python of pyDVL's own environment.

It reads a file of arrays, and prints one line of JSON for each timed run.
"""

import json
import sys
import time
import warnings

import numpy as np
from pydvl import valuation as dvl
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier


def report(name, valuation, train):
    wall, cpu = time.perf_counter(), time.process_time()
    result = valuation.fit(train).result
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    values = result.values[np.argsort(result.indices)].tolist()
    print(json.dumps({"name": name, "wall": wall, "cpu": cpu, "values": values}), flush=True)


def knn(train, validation, repeats):
    for name, part in [("warm-up", train[:100]), *[("knn", train)] * repeats]:
        report(name, dvl.KNNShapleyValuation(KNeighborsClassifier(5), validation, False), part)


def shapley(train, validation, repeats, seconds):
    # Both classes are equally common in validation, so the empty subset scores one half.
    utility = dvl.ModelUtility(
        GaussianNB(), dvl.SupervisedScorer("accuracy", validation, 0.5), show_warnings=False
    )
    samplers = {
        "permutation": lambda seed: dvl.PermutationSampler(seed=seed),
        "antithetic": lambda seed: dvl.AntitheticPermutationSampler(seed=seed),
        "truncated": lambda seed: dvl.PermutationSampler(dvl.RelativeTruncation(0.01), seed=seed),
    }
    runs = [(name, samplers[name], seed) for name in samplers for seed in range(repeats)]
    for name, sampler, seed in [("warm-up", samplers["permutation"], 0), *runs]:
        rule = dvl.MaxTime(seconds)
        report(name, dvl.ShapleyValuation(utility, sampler(seed), rule, show_warnings=False), train)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    task, path, count, *limit = sys.argv[1:]
    data = np.load(path)
    pairs = dvl.Dataset(data["x"], data["y"]), dvl.Dataset(data["points"], data["answers"])
    if "groups" in data:
        pairs = dvl.GroupedDataset(data["x"], data["y"], data["groups"]), pairs[1]
    {"knn": knn, "shapley": shapley}[task](*pairs, int(count), *map(float, limit))
