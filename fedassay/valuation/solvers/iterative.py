"""Solving `(H + damping) x = v` with products alone: conjugate gradients, and LiSSA."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fedassay.valuation.curvature import Curvature, in_memory
from fedassay.valuation.solvers.spectrum import Solver, damping_of
from fedassay.valuation.transport import Operator

_TOLERANCE, _ROUGH = 1e-5, 0.05
_MOST_CG_STEPS, _MOST_LISSA_STEPS = 1000, 5000
_LISSA_RECORDS, _POWER_STEPS = 1024, 20


def conjugate_gradients(curvature: Curvature, solver: Solver) -> Operator:
    return partial(_cg, curvature, solver, damping_of(curvature, solver))


def _cg(curvature: Curvature, solver: Solver, damping: float, vectors: Tensor) -> Tensor:
    residual = vectors.to(torch.float64, copy=True)
    solution, heading = torch.zeros_like(residual), residual.clone()
    squared = residual.square().sum(dim=1, keepdim=True)
    enough = _TOLERANCE**2 * squared
    for _ in range(solver.iterations or _MOST_CG_STEPS):
        if not (left := (squared > enough)[:, 0]).any():
            break
        along = heading[left]
        bent = curvature.times(along) + damping * along
        step = squared[left] / (along * bent).sum(dim=1, keepdim=True)
        solution[left] += step * along
        residual[left] -= step * bent
        before, squared = squared, residual.square().sum(dim=1, keepdim=True)
        heading[left] = residual[left] + (squared / before)[left] * along
    return _checked(curvature, solver, damping, vectors, solution)


def lissa(curvature: Curvature, solver: Solver) -> Operator:
    """The recursion `x += (v - (H + damping) x) / scale`, with H from a fresh sample each step.

    It is stable when `scale` is above the largest eigenvalue, which power iteration finds.
    """
    damping = damping_of(curvature, solver)
    vector = torch.randn(1, curvature.size, generator=torch.Generator().manual_seed(0))
    vector = vector.to(curvature.zeros().device, torch.float64)
    for _ in range(_POWER_STEPS):
        vector = curvature.times(vector / vector.norm())
    return partial(_lissa, curvature, solver, damping, 1.1 * float(vector.norm()) + damping)


def _lissa(
    curvature: Curvature, solver: Solver, damping: float, scale: float, vectors: Tensor
) -> Tensor:
    # The slowest error falls by damping / scale a step. Averaging the second half of the steps
    # then removes most of the samples' noise.
    steps = solver.iterations or min(_MOST_LISSA_STEPS, math.ceil(12 * scale / damping))
    solution, total = torch.zeros(2, *vectors.shape, dtype=torch.float64, device=vectors.device)
    for step, sample in zip(range(steps), _samples(curvature), strict=False):
        solution += (vectors - sample.times(solution) - damping * solution) / scale
        if step >= steps // 2:
            total += solution
    return _checked(curvature, solver, damping, vectors, total / (steps - steps // 2))


def _samples(curvature: Curvature) -> Iterator[Curvature]:
    """Endless random parts of the records, which use every record equally often."""
    batches, generator = list(curvature.batches()), torch.Generator().manual_seed(0)
    inputs, labels, weights = (torch.cat(column) for column in zip(*batches, strict=True))
    sample = partial(
        in_memory,
        curvature.network,
        curvature.point,
        rows=len(batches[0][1]),
        numbers=curvature.numbers,
    )
    while True:
        order = torch.randperm(len(labels), generator=generator)
        for picks in order.tensor_split(math.ceil(len(labels) / _LISSA_RECORDS)):
            yield sample((inputs[picks], labels[picks], weights[picks]))


def _checked(
    curvature: Curvature, solver: Solver, damping: float, vectors: Tensor, solution: Tensor
) -> Tensor:
    missed = float((curvature.times(solution) + damping * solution - vectors).norm())
    if not missed <= _ROUGH * float(vectors.norm()):
        solver.complain(
            f"Solver {solver.name} has not converged: its residual is "
            f"{missed / float(vectors.norm()):.0%} of the vector that it solved for. Raise "
            "`iterations` or `damping`."
        )
    return solution.to(vectors.dtype)
