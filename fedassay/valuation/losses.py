"""A user's loss, of any reduction, as one number per record."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedassay.errors import InputError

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


def require_classes(outputs: Any, labels: Tensor) -> None:
    """The default loss runs on any numbers, and means something only for two or more classes."""
    advice = "For one logit give loss=nn.BCEWithLogitsLoss(), and for a regression nn.MSELoss()."
    if torch.is_tensor(outputs) and (outputs.ndim < 2 or outputs.shape[1] == 1):
        raise InputError(f"The default loss, cross-entropy, needs a logit for each class. {advice}")
    soft = labels.is_floating_point() and labels.ndim > 1
    if soft and ((labels < 0).any() or ((labels.sum(dim=1) - 1).abs() > 0.01).any()):
        message = f"The labels are not probabilities, as the default loss expects. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _takes_reduction(loss: Loss) -> bool:
    try:
        return "reduction" in inspect.signature(loss).parameters
    except (TypeError, ValueError):
        return False


def _by_record(loss: Loss, outputs: Any, labels: Tensor) -> Tensor:
    terms, records = loss(outputs, labels), len(labels)
    if torch.is_tensor(outputs) and terms.numel() > max(outputs.numel(), labels.numel()):
        raise InputError(
            f"The loss broadcasts outputs of shape {list(outputs.shape)} against labels of shape "
            f"{list(labels.shape)}, which mixes records. Give both the same shape."
        )
    if terms.ndim and len(terms) == records:
        return terms.reshape(records, -1).mean(dim=1)
    each = _one_by_one(loss, outputs, labels)
    if records > 1 and terms.numel() == 1:
        gaps = torch.stack([terms.sum() - each.mean(), (terms.sum() - each.sum()) / records])
        if gaps.abs().min() > 1e-3 * each.abs().mean():
            raise InputError(
                "The loss of a batch is neither the mean nor the sum of its records' losses, as "
                "happens with class weights or broadcast labels. Make it return one loss per "
                'record, with reduction="none".'
            )
    return each


def _one_by_one(loss: Loss, outputs: Any, labels: Tensor) -> Tensor:
    """For a loss that reduces by itself. On a batch of one, a sum and a mean are the same."""

    def alone(output: Tensor, label: Tensor) -> Tensor:
        return loss(output[None], label[None]).mean()

    try:
        return torch.func.vmap(alone)(outputs, labels)
    except RuntimeError:
        return torch.stack([alone(*record) for record in zip(outputs, labels, strict=True)])
