"""TracIn at one checkpoint, by Captum and by Kronfluence, each in its fastest exact mode.

Both functions return `(values, seconds)`: each training record's cross-entropy gradient times the
mean validation gradient, and the wall time of the peer's scoring call alone.
"""

import copy
import logging
import tempfile
import time
import warnings

from captum.influence import TracInCP
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def captum_tracin(model, state, train, validation, batch_size):
    model = _loaded(model, state)
    tracin = TracInCP(
        model,
        _batches(train, batch_size),
        checkpoints=["loaded"],
        # Captum calls this for every batch. The state is in place, so give only a learning rate.
        checkpoints_load_func=lambda *_: 1.0,
        loss_fn=nn.CrossEntropyLoss(reduction="sum"),
        sample_wise_grads_per_batch=True,
    )
    queries = _batches(validation, batch_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input Tensor 0 did not already require gradients")
        start = time.perf_counter()
        sums = tracin.influence(queries, aggregate=True)
        seconds = time.perf_counter() - start
    return _mean(sums, validation), seconds


def kronfluence_tracin(model, state, train, validation, batch_size):
    """The time includes Kronfluence's own `gc.collect()` calls, which slow as the heap grows."""
    task = _Classification()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="kronfluence")
        analyzer = Analyzer(
            "tracin",
            prepare_model(_loaded(model, state), task),
            task,
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=scratch,
        )
        records, queries = TensorDataset(*train), TensorDataset(*validation)
        analyzer.fit_all_factors(
            "identity", records, batch_size, factor_args=FactorArguments(strategy="identity")
        )
        start = time.perf_counter()
        analyzer.compute_pairwise_scores(
            "scores",
            "identity",
            query_dataset=queries,
            train_dataset=records,
            per_device_query_batch_size=batch_size,
            per_device_train_batch_size=batch_size,
            score_args=ScoreArguments(aggregate_query_gradients=True),
        )
        seconds = time.perf_counter() - start
        return _mean(analyzer.load_pairwise_scores("scores")["all_modules"], validation), seconds


class _Classification(Task):
    def compute_train_loss(self, batch, model, sample=False):
        x, y = batch
        return nn.functional.cross_entropy(model(x), y, reduction="sum")

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)


def _loaded(model, state):
    """A copy, because both peers change the model that they are given."""
    model = copy.deepcopy(model)
    model.load_state_dict(state)
    return model.eval().requires_grad_()


def _batches(records, batch_size):
    """Ready-made batches, which spare Captum collating them one record at a time."""
    x, y = records
    return DataLoader(
        list(zip(x.split(batch_size), y.split(batch_size), strict=True)), batch_size=None
    )


def _mean(sums, validation):
    """Both peers sum over the validation records."""
    return sums.detach().double().numpy().ravel() / len(validation[1])
