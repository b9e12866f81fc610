"""How well a model predicts. Nothing here fails, whatever the labels or the predictions."""

import math
from collections.abc import Iterable

import numpy as np

from fedassay.arrays import Array


def auc(scores: Array, positive: Array) -> float:
    """The chance that a positive record outscores a negative one; NaN without both kinds."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    if not (pairs := len(positives) * len(negatives)):
        return math.nan
    beaten, beaten_or_tied = (negatives.searchsorted(positives, side) for side in ("left", "right"))
    return float((beaten.sum() + beaten_or_tied.sum()) / 2 / pairs)


def measure(log_probabilities: Iterable[Array], labels: Array) -> dict[str, object]:
    """The mean loss at each checkpoint, and the last one's accuracy and one-against-rest AUC."""
    losses = []
    for last in log_probabilities:
        losses.append(float(-last[np.arange(len(labels)), labels].mean()))
    return {
        "loss_start": losses[0],
        "loss_end": losses[-1],
        "accuracy": float((last.argmax(axis=1) == labels).mean()),
        "auc": float(
            np.mean([auc(last[:, label], labels == label) for label in np.unique(labels)])
        ),
        "losses": losses,
    }
