"""A user's loss, of any reduction, as one number per record."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Loss = Callable[[Any, Tensor], Tensor]


def per_record(loss: Loss | None) -> Loss:
    """A loss with several terms per record, such as a squared error per output, is their mean."""
    loss = nn.functional.cross_entropy if loss is None else loss
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        loss = copy.copy(loss)
        vars(loss)["reduction"] = "none"
    elif _takes_reduction(loss):
        loss = partial(loss, reduction="none")  # type: ignore[call-arg]
    return partial(_by_record, loss)


def _takes_reduction(loss: Loss) -> bool:
    try:
        return "reduction" in inspect.signature(loss).parameters
    except (TypeError, ValueError):
        return False


def _by_record(loss: Loss, outputs: Any, labels: Tensor) -> Tensor:
    terms, records = loss(outputs, labels), len(labels)
    if terms.ndim and len(terms) == records:
        return terms.reshape(records, -1).mean(dim=1)

    # The loss reduces by itself. On a batch of one, a sum and a mean are the same.
    def alone(output: Tensor, label: Tensor) -> Tensor:
        return loss(output[None], label[None]).mean()

    try:
        return torch.func.vmap(alone)(outputs, labels)
    except RuntimeError:
        return torch.stack([alone(*record) for record in zip(outputs, labels, strict=True)])
