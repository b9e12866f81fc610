"""A user's records, given as tensors or a Dataset, in batches on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedassay.errors import InputError

Data = tuple[Any, Any] | Dataset[Any]


@dataclass(frozen=True)
class Batches:
    """`name` is the argument that held `data`. Floating inputs take the model's `dtype`."""

    name: str
    data: Data
    size: int
    device: torch.device
    dtype: torch.dtype

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        empty = True
        for batch in self._raw():
            if not (isinstance(batch, tuple | list) and [type(x) for x in batch] == [Tensor] * 2):
                raise InputError(f"Each item of `{self.name}` must be a pair (x, y) of numbers.")
            inputs, labels = (
                x.detach().to(self.device, self.dtype if x.is_floating_point() else None)
                for x in batch
            )
            empty = False
            yield inputs, labels if labels.is_floating_point() else labels.long()
        if empty:
            raise InputError(f"`{self.name}` has no records.")

    def count(self) -> int:
        return sum(len(labels) for _, labels in self)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report torch's complaints about shapes, types and labels as faults of this argument."""
        try:
            yield
        except (InputError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"The model and loss cannot be run on `{self.name}`: {error}"
            ) from error

    def _raw(self) -> Iterator[Any]:
        data = self.data.tensors if type(self.data) is TensorDataset else self.data
        if isinstance(data, Dataset):
            # The loader's own generator leaves the caller's random state alone.
            yield from DataLoader(data, self.size, generator=torch.Generator())
            return
        if not (isinstance(data, tuple | list) and len(data) == 2):
            raise InputError(
                f"`{self.name}` must be a pair (x, y) or a Dataset, not a {type(data).__name__}."
            )
        if len(data[0]) != len(data[1]):
            raise InputError(f"`{self.name}` has {len(data[0])} inputs but {len(data[1])} labels.")
        inputs, labels = (x if isinstance(x, Tensor) else np.asarray(x) for x in data)
        for start in range(0, len(labels), self.size):
            try:
                yield [_tensor(x[start : start + self.size]) for x in (inputs, labels)]
            except TypeError:
                raise InputError(f"`{self.name}` must hold numbers only.") from None


def _tensor(rows: Any) -> Tensor:
    return rows.as_subclass(Tensor) if isinstance(rows, Tensor) else torch.from_numpy(rows.copy())
