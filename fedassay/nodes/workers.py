"""Work on blocks of records, as Ray tasks inside the party.

Ray may run a task twice, so a task is a pure function and never draws noise.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
import ray

from fedassay.arrays import Array
from fedassay.valuation.gradients import BLANK

Block = tuple[Array, Array]
Output = TypeVar("Output")

BLOCK_NUMBERS = 1 << 22
_BLOCK_ROWS = 8192


class Workers(Protocol):
    def __call__(
        self, work: Callable[[Array, Array], Output], blocks: Iterable[Block]
    ) -> Iterator[Output]:
        """`work(inputs, labels)` for each block, in order."""


def in_process(work: Callable[[Array, Array], Output], blocks: Iterable[Block]) -> Iterator[Output]:
    return (work(*block) for block in blocks)


@ray.remote
def _task(work: Callable[[Array, Array], Any], inputs: Array, labels: Array) -> Any:
    return work(inputs, labels)


def on_ray(
    work: Callable[[Array, Array], Output], blocks: Iterable[Block], *, cpus: int = 0, gpus: int = 0
) -> Iterator[Output]:
    """Keep one task per CPU in flight, which bounds both processes and memory.

    Each task reserves `cpus` and `gpus`. In a simulation Flower's actor holds them all, so a
    task that asked for one would never start.
    """
    width = max(1, int(ray.cluster_resources().get("CPU", 1)))
    task = _task.options(num_cpus=cpus, num_gpus=gpus)
    stored = ray.put(work)
    pending: deque[Any] = deque()
    for block in blocks:
        pending.append(task.remote(stored, *block))
        if len(pending) == width:
            yield ray.get(pending.popleft())
    while pending:
        yield ray.get(pending.popleft())


def block_sizes(rows: int, numbers_per_row: int, *, fixed: int = 0) -> list[int]:
    """Blocks of bounded memory. They don't depend on the workers, so neither do results.

    Where a block has to handle `fixed` numbers whatever its size, it may grow as large as that.
    """
    size = min(_BLOCK_ROWS, max(1, max(BLOCK_NUMBERS, fixed) // numbers_per_row))
    return [min(size, rows - start) for start in range(0, rows, size)]


def cut(inputs: Array, labels: Array, sizes: Iterable[int]) -> Iterator[Block]:
    """Blocks of these sizes, padded with blank records once the real ones run out.

    Parties work through their declared number of rows, so that neither the traffic nor the bulk
    of the time depends on the true one.
    """
    start = 0
    for size in sizes:
        block = slice(start, start + size)
        blank = (0, size - len(labels[block]))
        yield (
            np.pad(inputs[block], (blank, (0, 0))),
            np.pad(labels[block], blank, constant_values=BLANK),
        )
        start += size
