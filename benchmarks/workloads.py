"""The data and models that the speed benchmarks run on."""

import numpy as np
import pandas as pd
from images import load
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn():
    """206,922 parameters."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def fashion():
    """Fashion-MNIST's 60,000 training images and their labels."""
    images, labels = load().train
    return images[..., 0], labels


def _write_study(folder, head, parties):
    """`parties` has each one's record count and other keys, with the validator's first."""
    tables = ["validator", *(f"sites.site{number}" for number in range(1, len(parties)))]
    rest = (
        f"[{table}]\nrecords = {count}\n{keys}\n"
        for table, (count, keys) in zip(tables, parties, strict=True)
    )
    (folder / "study.toml").write_text("\n".join([head, *rest]))
    return folder / "study.toml"


def fashion_study(folder, *, kind="mlp", per_site=12_500):
    """Four sites and 5,000 validation records."""
    images, labels = fashion()
    np.savez(folder / "fashion.npz", images=images, labels=labels)
    head = (
        f'[label]\ncolumn = "labels"\nclasses = {list(range(10))}\n'
        "[features]\nimages = { shape = [28, 28], range = [0, 255] }\n"
        f'[model]\nkind = "{kind}"\nhidden = [64]\n'
    )
    ranges = [(55_001, 60_000), *((n * per_site + 1, (n + 1) * per_site) for n in range(4))]
    return _write_study(
        folder, head, [(b - a + 1, f'path = "fashion.npz"\nrows = [{a}, {b}]') for a, b in ranges]
    )


def tabular_study(folder, *, sites, per_site):
    """Sixteen numbers and four categories, with 10,000 validation records."""
    generator = np.random.default_rng(0)
    effects, parties = generator.normal(size=16) / 2, []
    for number, count in enumerate([10_000, *[per_site] * sites]):
        numbers = generator.normal(size=(count, 16))
        table = pd.DataFrame(numbers.round(4)).add_prefix("x")
        for column in range(4):
            table[f"c{column}"] = generator.choice(list("abcd"), count)
        table["y"] = (numbers @ effects > generator.logistic(size=count)).astype(int)
        table.to_csv(folder / f"{number}.csv", index=False)
        parties.append((count, f'path = "{number}.csv"'))
    features = [f"x{n} = {{ range = [-3, 3] }}" for n in range(16)]
    features += [f'c{n} = {{ levels = ["a", "b", "c", "d"] }}' for n in range(4)]
    head = "\n".join(
        [
            '[label]\ncolumn = "y"\nclasses = [0, 1]\n[features]',
            *features,
            "[training]\ndelta = 1e-7\n",
        ]
    )
    return _write_study(folder, head, parties)
