"""Valuing one party's own records with any PyTorch model. Nothing here is private."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedassay.errors import InputError
from fedassay.text import listing, suggestion
from fedassay.valuation.batches import Batches, Data
from fedassay.valuation.devices import require_device
from fedassay.valuation.gradients import Network
from fedassay.valuation.losses import Loss, per_record
from fedassay.valuation.models import trainable
from fedassay.valuation.probe import fastest_network, summed_gradient

State = Mapping[str, Tensor]

_BATCH_NUMBERS = 1 << 21
_BATCH_LIMITS = (8, 2048)


def value_records(
    model: nn.Module,
    checkpoints: Iterable[State],
    train: Data,
    validation: Data,
    method: str = "tracin",
    *,
    loss: Loss | None = None,
    learning_rate: float | Sequence[float] = 1.0,
    order: int | None = None,
    suspicion: str = "loss",
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> pd.DataFrame:
    """Each training record's value for the mean validation loss. Positive means helpful.

        value_j = sum over t of  learning_rate_t * <g_j(checkpoint t), u_t>

    Under `tracin`, `u_t` is the mean validation gradient at checkpoint t. `in_run_shapley` sums
    over the steps between checkpoints, and takes `u_t` at each step's midpoint (`order=2`, the
    default) or start (`order=1`). Frozen parameters are left out, and `model` is not changed.

    Args:
        model: Called as `model(x)`, in eval mode.
        checkpoints: State dicts, in training order.
        train: `(x, y)` tensors or arrays, or a Dataset of such pairs.
        validation: The same.
        method: `"tracin"` or `"in_run_shapley"`.
        loss: `loss(output, y)` with any reduction. Cross-entropy by default.
        learning_rate: One weight, or one for each t. To get units of validation loss, give the
            total weight that one record's gradient had in the training that t stands for.
        order: 1 or 2, for `in_run_shapley`.
        suspicion: `"loss"`, the record's mean loss with checkpoint t weighted by t, or
            `"self_influence"`, the weighted sum of its squared gradient norms.
        batch_size: Bounds memory, and has no effect on the result. By default, one that
            keeps a batch's activations near 8 MB.
        device: Where to compute. By default, where the model is.

    Returns:
        Columns `value` and `suspicion`, with one row per training record, in order.

    Raises:
        InputError: An argument is wrong, or a record's gradient is not finite.
    """
    _require_one_of("method", method, ("tracin", "in_run_shapley"))
    _require_one_of("suspicion", suspicion, ("loss", "self_influence"))
    if order not in (None, 1, *([2] if method == "in_run_shapley" else [])):
        raise InputError(f"`order` cannot be {order!r} with method {method!r}.")
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise InputError(f"`batch_size` must be a positive whole number, but is {batch_size!r}.")
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    states = _states(checkpoints, model, least=1 if method == "tracin" else 2)
    weights = _weights(learning_rate, len(states) - (method == "in_run_shapley"))

    first = next(model.parameters(), torch.zeros(()))
    place = require_device(first.device if device is None else device)
    model = copy.deepcopy(model).to(place).eval()
    model.load_state_dict(states[len(weights) - 1])
    batches = partial(Batches, device=place, dtype=first.dtype)
    with (sample := batches("train", train, 3)).blamed():
        network, numbers = fastest_network(model, per_record(loss), *next(iter(sample)))
    size = batch_size or int(np.clip(_BATCH_NUMBERS // numbers, *_BATCH_LIMITS))
    records, judges = batches("train", train, size), batches("validation", validation, size)

    values = suspicions = np.zeros(1)
    midpoints = method == "in_run_shapley" and order != 1
    for index, weight in enumerate(weights):
        model.load_state_dict(_midpoint(*states[index : index + 2]) if midpoints else states[index])
        with judges.blamed():
            direction = _mean_gradient(network, judges, index)
        if midpoints:
            model.load_state_dict(states[index])
        with records.blamed():
            products, signs = _score(network, records, direction, index, norms=suspicion != "loss")
        share = (index + 1) / sum(range(len(weights) + 1)) if suspicion == "loss" else weight
        values, suspicions = values + weight * products, suspicions + share * signs
    return pd.DataFrame({"value": values, "suspicion": suspicions})


def _score(
    network: Network, records: Batches, direction: State, checkpoint: int, *, norms: bool
) -> np.ndarray:
    """Each record's product with the direction, and its loss or squared norm: (2, records)."""
    point, columns = trainable(network.model), []
    for batch in records:
        done = network.backward(point, *batch)
        signs = done.squared_norms() + 0 * done.losses if norms else done.losses.double()
        columns.append(torch.stack([done.dot(direction), signs]).cpu().numpy())
    scores = np.concatenate(columns, axis=1)
    if (broken := np.flatnonzero(~np.isfinite(scores).all(axis=0))).size:
        raise _not_finite(records, broken, checkpoint)
    return scores


def _mean_gradient(network: Network, judges: Batches, checkpoint: int) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    count = 0
    for inputs, labels in judges:
        part = summed_gradient(network, inputs, labels)
        if not _finite(part):
            each = (
                summed_gradient(network, x[None], y[None])
                for x, y in zip(inputs, labels, strict=True)
            )
            broken = [count + n for n, gradient in enumerate(each) if not _finite(gradient)]
            raise _not_finite(judges, broken or range(count, count + len(labels)), checkpoint)
        total = {name: total[name] + part[name] for name in part} if total else part
        count += len(labels)
    return {name: part / count for name, part in total.items()}


def _finite(tensors: State) -> bool:
    return all(tensor.sum().isfinite() for tensor in tensors.values())


def _not_finite(data: Batches, records: Iterable[object], checkpoint: int) -> InputError:
    return InputError(
        f"The loss or gradient of record {listing(records)} of `{data.name}` is not finite at "
        f"checkpoint {checkpoint}, counting from 0. Look for NaN or infinite inputs."
    )


def _require_one_of(argument: str, given: str, known: Sequence[str]) -> None:
    if given not in known:
        raise InputError(
            f"`{argument}` is {given!r}, not one of {listing(known)}."
            + suggestion(str(given), known)
        )


def _states(checkpoints: Iterable[State], model: nn.Module, *, least: int) -> list[State]:
    states = list(checkpoints) if isinstance(checkpoints, Iterable) else [checkpoints]
    if not all(isinstance(state, Mapping) for state in states):
        raise InputError(
            "`checkpoints` must be a list of state dicts, such as [model.state_dict()]."
        )
    if len(states) < least:
        raise InputError(f"This method needs {least} or more checkpoints, and got {len(states)}.")
    shapes = {name: getattr(tensor, "shape", None) for name, tensor in model.state_dict().items()}
    for index, state in enumerate(states):
        for name in itertools.chain(shapes, state):
            if (
                name not in shapes
                or name not in state
                or getattr(state[name], "shape", None) != shapes[name]
            ):
                raise InputError(f"Checkpoint {index} does not fit the model at {name!r}.")
        if not _finite({name: state[name] for name, _ in model.named_parameters()}):
            raise InputError(f"Checkpoint {index} has a parameter that is not finite.")
    places = {tuple(state[name].data_ptr() for name in trainable(model)) for state in states}
    if len(places) < len(states):
        warnings.warn(
            "Some checkpoints are the same tensors. `model.state_dict()` follows later training, "
            "so keep `copy.deepcopy(model.state_dict())` instead.",
            stacklevel=3,
        )
    return states


def _weights(learning_rate: float | Sequence[float], count: int) -> list[float]:
    try:
        weights = np.broadcast_to(np.asarray(learning_rate, dtype=float), count)
    except (TypeError, ValueError):
        raise InputError(f"`learning_rate` must be one number, or {count} of them.") from None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("`learning_rate` must be finite and not negative.")
    return list(weights)


def _midpoint(start: State, end: State) -> State:
    floating = (name for name, x in start.items() if torch.is_tensor(x) and x.is_floating_point())
    return {**start, **{name: start[name] / 2 + end[name] / 2 for name in floating}}
