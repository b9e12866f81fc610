"""The models that a study can name, and their parameters as one flat vector."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from fedassay.arrays import Array
from fedassay.study import Study

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "sigmoid": nn.Sigmoid}


def build_model(study: Study) -> nn.Module:
    """The study's network, with one logit per class. Checkpoints supply its parameters."""
    hidden = study.model.hidden if study.model.kind == "mlp" else ()
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([study.inputs, *hidden, len(study.label.classes)]):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[study.model.activation]()]
    return nn.Sequential(*layers[:-1])


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def first_checkpoint(model: nn.Module, normal: Callable[[tuple[int, ...]], Array]) -> Array:
    """Random hidden weights that preserve the norm of an input, under a zero last layer.

    Every model so starts by giving all classes the same probability, and no site is credited
    with undoing a poor draw.
    """
    last = list(model.children())[-1]
    parts = []
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter is not last.weight:
            parts.append(normal((parameter.numel(),)) * math.sqrt(2 / len(parameter)))
        else:
            parts.append(np.zeros(parameter.numel()))
    return np.concatenate(parts).astype(np.float32)


def unflatten(model: nn.Module, flat: torch.Tensor) -> dict[str, torch.Tensor]:
    """Views of the last axis of `flat`, named and shaped like the model's parameters."""
    named = dict(model.named_parameters())
    pieces = flat.split([parameter.numel() for parameter in named.values()], dim=-1)
    return {
        name: piece.unflatten(-1, parameter.shape)
        for (name, parameter), piece in zip(named.items(), pieces, strict=True)
    }


def log_probabilities(model: nn.Module, checkpoint: Array, inputs: Array) -> Array:
    """Each record's log probability of each class, shape (records, classes)."""
    parameters = unflatten(model, torch.tensor(checkpoint))
    with torch.no_grad():
        logits = torch.cat(
            [
                torch.func.functional_call(model, parameters, block)
                for block in torch.from_numpy(inputs).split(8192)
            ]
        )
    return logits.double().log_softmax(dim=1).numpy()
