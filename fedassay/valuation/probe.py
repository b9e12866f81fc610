"""Trying an unknown model on a few records, to find how it can be scored correctly."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedassay.errors import InputError
from fedassay.valuation.gradients import Network
from fedassay.valuation.losses import Loss
from fedassay.valuation.models import trainable

_TOLERANCE = 1e-2  # Wide enough for reduced precision. A wrong pairing is off by about 1.


def fastest_network(
    model: nn.Module, loss: Loss, inputs: Tensor, labels: Tensor
) -> tuple[Network, int]:
    """`checked_network`, with convolutions laid out channels last if the model still runs so."""
    kernels = [each.weight for each in model.modules() if type(each) is nn.Conv2d]
    for kernel in kernels:
        kernel.data = torch.empty_like(kernel, memory_format=torch.channels_last).copy_(kernel.data)
    try:
        return checked_network(model, loss, inputs, labels)
    except RuntimeError:  # Such as a `view` of a convolution's output.
        if not kernels:
            raise
    for kernel in kernels:
        kernel.data = kernel.data.clone(memory_format=torch.contiguous_format)
    return checked_network(model, loss, inputs, labels)


def checked_network(
    model: nn.Module, loss: Loss, inputs: Tensor, labels: Tensor
) -> tuple[Network, int]:
    """The network, with hooks on the layers where they give the right answer.

    Also returns about how many numbers one record takes up in a pass.
    """
    if not (point := trainable(model)):
        raise InputError("The model has no trainable parameter, so no record has a gradient.")
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise InputError(
                f"Layer {name!r} always uses its batch's statistics, so a record has no gradient "
                "of its own. Give it track_running_stats=True, or use GroupNorm."
            )
    network = Network(model, loss)
    picks = torch.arange(3, device=labels.device) % len(labels)
    inputs, labels = inputs[picks], labels[picks]
    pair, triple = (network.backward(point, inputs[:n], labels[:n]) for n in (2, 3))
    if not _agree(pair.losses, triple.losses[:2]):
        raise InputError(
            "A record's loss changes with the rest of its batch, or from call to call, even in "
            "eval mode. Remove what mixes records or draws random numbers."
        )
    # An axis that has the batch's length at two batch sizes is the batch.
    network = replace(network, hooked=frozenset(pair.calls.keys() & triple.calls.keys()))
    numbers = inputs[0].numel() + sum(call.deltas.numel() for call in pair.calls.values()) // 2

    # The model may still reorder its rows. With the first record's gradient as the direction,
    # moving that record through the batch shows whether each value stays with its record.
    direction = summed_gradient(network, inputs[:1], labels[:1])
    alone = torch.cat(
        [network.backward(point, inputs[[n]], labels[[n]]).dot(direction) for n in range(3)]
    )
    for order in ([0, 1, 2], [2, 0, 1]):
        if not _agree(
            network.backward(point, inputs[order], labels[order]).dot(direction), alone[order]
        ):
            return replace(network, hooked=frozenset()), numbers
    return network, numbers


@torch.enable_grad()
def summed_gradient(network: Network, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The gradient of the batch's total loss at the model's own parameters."""
    point = trainable(network.model)
    total = network.loss(network.model(inputs), labels).sum()
    if not total.requires_grad:
        raise InputError("The loss does not depend on any trainable parameter.")
    parts = torch.autograd.grad(total, list(point.values()), materialize_grads=True)
    return {name: part.to_dense() for name, part in zip(point, parts, strict=True)}


def _agree(one: Tensor, other: Tensor) -> bool:
    """A number that is not finite passes here, to be reported with its record later."""
    return not bool(((one - other).abs() > _TOLERANCE * other.abs().max() + 1e-6).any())
