"""A table in any format, as columns of text."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedassay.arrays import Array
from fedassay.data.headers import position
from fedassay.errors import InputError

Cells = Any
"""An Arrow array of strings, without nulls."""


def threads() -> ThreadPoolExecutor:
    """For work in Arrow and NumPy, which lets other threads run."""
    return ThreadPoolExecutor(min(8, pa.cpu_count()))


def return_memory() -> None:
    """After reading, Arrow and the C library would each keep about a file's worth for reuse."""
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def as_cells(texts: Sequence[str]) -> Cells:
    return pa.array(texts, pa.string())


def distinct(cells: Cells) -> tuple[list[str], NDArray[np.int32]]:
    """Each spelling without its stray spaces, in order of first use, and each row's index to it."""
    coded = cells.dictionary_encode()
    return pc.utf8_trim_whitespace(coded.dictionary).to_pylist(), coded.indices.to_numpy()


@dataclass(frozen=True)
class Table:
    """`numbers` counts the file's data rows from 1, and `line` finds a row's line, if it has one.

    `stacks` holds the arrays of images that an archive has in place of columns.
    """

    path: Path
    names: Sequence[str]
    columns: Sequence[Cells]
    numbers: NDArray[np.intp]
    line: Callable[[int], int] | None = None
    delimiter: str = ""
    stacks: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of_rows(cls, path: Path, names: Sequence[str], rows: Sequence[Sequence[str]]) -> "Table":
        columns = [
            as_cells([row[at] if at < len(row) else "" for row in rows]) for at in range(len(names))
        ]
        return cls(path, names, columns, np.arange(1, len(rows) + 1))

    def __getitem__(self, name: str) -> Cells:
        return self.columns[position(self.path, self.names, name)]

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, keep: NDArray[np.bool_]) -> "Table":
        if keep.all():
            return self
        columns = [cells.filter(pa.array(keep)) for cells in self.columns]
        return replace(self, columns=columns, numbers=self.numbers[keep])

    def without_blank_rows(self) -> "Table":
        """Blank rows are not data rows, so the rest are numbered again."""
        blank = np.arange(len(self))
        for cells in self.columns:
            some = cells if len(blank) == len(self) else cells.take(blank)
            blank = blank[pc.binary_length(pc.utf8_trim_whitespace(some)).to_numpy() == 0]
        keep = np.ones(len(self), bool)
        keep[blank] = False
        return replace(self.where(keep), numbers=np.arange(1, keep.sum() + 1))

    def place(self, index: int) -> str:
        number = int(self.numbers[index])
        return f"row {number}" + (f" (line {self.line(number)})" if self.line else "")

    def error(self, column: str, index: int, cause: str) -> InputError:
        return InputError(f"{self.path}, {self.place(index)}, column {column!r}: {cause}")

    def read(
        self, column: str, meaning: Callable[[str], object], among: Array | None = None
    ) -> Array:
        """`meaning` of each row's cell, or of those `among`. It is asked once for each spelling.

        A `ValueError` from it is reported at the first row with that spelling.
        """
        spellings, codes = distinct(self[column] if among is None else self[column].take(among))
        meanings = []
        for code, spelling in enumerate(spellings):
            try:
                meanings.append(meaning(spelling))
            except ValueError as error:
                index = int(np.argmax(codes == code))
                raise self.error(
                    column, index if among is None else among[index], str(error)
                ) from None
        return np.array(meanings)[codes]
