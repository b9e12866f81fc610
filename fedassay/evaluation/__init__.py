"""How good a set of values is. These tools read records in the clear: nothing here is private.

Values are an array of shape (records,) or (records, validation points), or a frame with a `value`
column and perhaps `point_0`, `point_1`, ... Positive means helpful, and NaN means not scored.
"""

from fedassay.evaluation.comparison import compare
from fedassay.evaluation.datamodeling import Estimate, half_subsets, lds
from fedassay.evaluation.rankings import label_error_auroc, top_k_overlap
from fedassay.evaluation.retraining import removal_curve, retrain, weighted_accuracy_drop
from fedassay.evaluation.trivial import baselines

__all__ = [
    "Estimate",
    "baselines",
    "compare",
    "half_subsets",
    "label_error_auroc",
    "lds",
    "removal_curve",
    "retrain",
    "top_k_overlap",
    "weighted_accuracy_drop",
]
