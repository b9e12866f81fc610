"""Every record's loss gradient at one point, from one forward and one backward pass.

A linear layer's gradient for a record is the outer product of the gradient at its output and
its input. Norms, inner products and sums all follow from those two factors.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedassay.valuation.models import unflatten

BLANK = -100
"""The label of a padding row, whose loss and gradient are zero."""

# Past this size a factor counts as not finite. Below it, no product of two factors overflows,
# and no factor small enough to underflow in a norm can be multiplied back into significance.
_LARGEST_FACTOR = 1e15


@dataclass(frozen=True)
class _Layer:
    """Record i has weight gradient `outer(deltas[i], inputs[i])` and bias gradient `deltas[i]`."""

    name: str
    inputs: Tensor
    deltas: Tensor


@dataclass(frozen=True)
class RecordGradients:
    """One gradient per record. Where `finite` is false, the gradient and the loss are zero."""

    model: nn.Module
    layers: list[_Layer]
    losses: Tensor
    norms: Tensor
    finite: Tensor

    def scaled(self, scales: Tensor) -> "RecordGradients":
        """Each record's gradient times its own non-negative scale."""
        layers = [
            replace(layer, deltas=layer.deltas * scales.to(layer.deltas.dtype)[:, None])
            for layer in self.layers
        ]
        return replace(self, layers=layers, norms=self.norms * scales)

    def dot(self, vectors: Tensor) -> Tensor:
        """Inner products with flat vectors (vectors, parameters), shape (records, vectors)."""
        parts = unflatten(self.model, vectors)
        total = torch.zeros(len(self.norms), len(vectors), dtype=torch.float64)
        for layer in self.layers:
            weights, biases = parts[f"{layer.name}.weight"], parts[f"{layer.name}.bias"]
            change = torch.einsum("ri,voi->rvo", layer.inputs, weights) + biases
            total += (change * layer.deltas[:, None]).sum(dim=2)
        return total

    def sum(self) -> Tensor:
        """The flat sum over the records."""
        parts = [
            ((layer.deltas.T @ layer.inputs).flatten(), layer.deltas.sum(dim=0))
            for layer in self.layers
        ]
        return torch.cat([part for pair in parts for part in pair])

    def dense(self) -> Tensor:
        """The gradients written out, shape (records, parameters)."""
        parts = [
            ((layer.deltas[:, :, None] * layer.inputs[:, None]).flatten(1), layer.deltas)
            for layer in self.layers
        ]
        return torch.cat([part for pair in parts for part in pair], dim=1)


def record_gradients(
    model: nn.Module, point: Tensor, inputs: Tensor, labels: Tensor
) -> RecordGradients:
    """The cross-entropy gradients of a stack of linear layers whose flat parameters are `point`."""
    parameters = unflatten(model, point)
    seen: list[tuple[str, Tensor, Tensor]] = []
    with torch.enable_grad():
        flow = inputs
        for name, module in model.named_children():
            if isinstance(module, nn.Linear):
                output = nn.functional.linear(
                    flow, parameters[f"{name}.weight"], parameters[f"{name}.bias"]
                )
                seen.append((name, flow.detach(), output.requires_grad_()))
                flow = output
            else:
                flow = module(flow)
        losses = nn.functional.cross_entropy(flow, labels, reduction="none", ignore_index=BLANK)
        deltas = torch.autograd.grad(losses.sum(), [output for _, _, output in seen])
    layers = [
        _Layer(name, given, delta) for (name, given, _), delta in zip(seen, deltas, strict=True)
    ]

    sizes = torch.stack(
        [
            torch.linalg.vector_norm(factor, dim=1, dtype=torch.float64)
            for layer in layers
            for factor in (layer.inputs, layer.deltas)
        ]
    )
    finite = (sizes < _LARGEST_FACTOR).all(dim=0) & losses.isfinite()
    norms = ((sizes[0::2] ** 2 + 1) * sizes[1::2] ** 2).sum(dim=0).sqrt()
    if not finite.all():
        keep = finite[:, None]
        layers = [_Layer(x.name, x.inputs.where(keep, 0), x.deltas.where(keep, 0)) for x in layers]
    return RecordGradients(
        model, layers, losses.detach().where(finite, 0), norms.where(finite, 0), finite
    )
