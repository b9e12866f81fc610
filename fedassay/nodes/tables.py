"""Delimited text files, read into the columns that a study needs."""

import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import Array
from fedassay.errors import InputError
from fedassay.text import listing, loose, read_text, suggestion

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_CHUNK_CELLS = 200_000


@dataclass(frozen=True)
class Column:
    """Cells stored once each: row i holds `cells[codes[i]]`. Cells are in order of first use."""

    cells: list[str]
    codes: NDArray[np.intp]

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Column":
        codes = dict(zip(dict.fromkeys(cells), itertools.count()))
        return cls(list(codes), np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells)))


@dataclass(frozen=True)
class Selection:
    """A party's rows of a file: from `first` to `last`, those that pass every test in `where`."""

    where: Mapping[str, Callable[[str], bool]]
    first: int = 1
    last: int = sys.maxsize


@dataclass(frozen=True)
class Rows:
    """Some of a party's rows. `numbers` counts the file's data rows from 1, `lines` its lines."""

    path: Path
    numbers: NDArray[np.intp]
    lines: Sequence[int] | None
    columns: dict[str, Column]
    images: dict[str, Array] = field(default_factory=dict)
    delimiter: str = ""

    def place(self, index: int) -> str:
        return f"row {self.numbers[index]}" + (f" (line {self.lines[index]})" if self.lines else "")

    def error(self, column: str, cell: str, cause: str) -> InputError:
        """An error located at the first row that holds `cell`."""
        found = self.columns[column]
        index = int(np.argmax(found.codes == found.cells.index(cell)))
        return InputError(f"{self.path}, {self.place(index)}, column {column!r}: {cause}")


def read_table(
    path: Path, wanted: Sequence[str], selection: Selection, *, header: Sequence[str] | None
) -> Iterator[Rows]:
    """The `wanted` columns of the selected rows, in chunks.

    `header` names the columns of a file that has no header line. Blank rows are skipped, and so
    are title lines above a header.
    """
    text = read_text(path)
    needed = [*wanted, *selection.where]
    delimiter = _delimiter(text, needed, header)
    rows = _split(path, text, delimiter)
    if header is None:
        names, rows = _find_header(path, rows, needed)
        origin = "the header"
    else:
        names, origin = list(header), "[table] columns"
    position = {name: _position(path, names, name, origin) for name in needed}
    for one, other in itertools.combinations(wanted, 2):
        if position[one] == position[other]:
            raise InputError(f"{path}: the study's {one!r} and {other!r} are the same column.")
    tests = [(position[name], test) for name, test in selection.where.items()]
    selected = (
        (number, line, cells)
        for number, line, cells in _numbered(path, rows, names, origin)
        if selection.first <= number <= selection.last
        and (not tests or all(test(cells[index].strip()) for index, test in tests))
    )
    while chunk := list(itertools.islice(selected, 1 + _CHUNK_CELLS // len(names))):
        numbers, lines, table = zip(*chunk, strict=True)
        by_column = list(zip(*table, strict=False))
        columns = {
            name: Column.of(list(map(str.strip, by_column[position[name]]))) for name in wanted
        }
        yield Rows(path, np.array(numbers), lines, columns, delimiter=delimiter)


def _numbered(
    path: Path, rows: Iterator[tuple[int, list[str]]], names: Sequence[str], origin: str
) -> Iterator[tuple[int, int, list[str]]]:
    """Each data row with its number and line, once it is known to have a cell for each name."""
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    number = 0
    for line, cells in rows:
        if number == 0 and list(map(loose, cells)) == list(map(loose, names)):
            continue  # A header in a file that was said to have none.
        number += 1
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} (line {line}): {len(cells)} cells, but {origin} has "
                f"{len(names)}. Look for a stray delimiter or quote, a footer, or a cut-off file."
            )
        yield number, line, cells


def _delimiter(text: str, needed: Sequence[str], header: Sequence[str] | None) -> str:
    """The delimiter under which one of the first lines looks most like what the study expects."""
    lines = text[:1_000_000].split("\n")[:_TITLE_LINES]

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [[cell.strip('" ') for cell in line.split(delimiter)] for line in lines]
        if header is not None:
            return sum(len(row) == len(header) for row in rows), max(map(len, rows))
        return max(_names_found(row, needed) for row in rows), max(map(len, rows))

    return max(_DELIMITERS, key=fit)


def _split(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    lines = map(re.Match.group, re.finditer(r".*\n|.+", text))  # A StringIO would copy the text.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Look for a stray quote.") from None


def _names_found(cells: Sequence[str], needed: Sequence[str]) -> int:
    return len({loose(cell) for cell in cells} & {loose(name) for name in needed})


def _find_header(
    path: Path, rows: Iterator[tuple[int, list[str]]], needed: Sequence[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    first = list(itertools.islice(rows, _TITLE_LINES))
    if not first:
        raise InputError(f"{path}: the file is empty.")
    found = [_names_found(cells, needed) for _, cells in first]
    if not any(found):
        raise InputError(
            f"{path}: found no header with the study's columns ({listing(needed)}). "
            "For a file without a header, name its columns in [table] columns."
        )
    at = found.index(max(found))
    return [name.strip() for name in first[at][1]], itertools.chain(first[at + 1 :], rows)


def _position(path: Path, names: Sequence[str], wanted: str, origin: str) -> int:
    exact = [index for index, name in enumerate(names) if name == wanted]
    matches = exact or [index for index, name in enumerate(names) if loose(name) == loose(wanted)]
    if not matches:
        raise InputError(
            f"{path}: column {wanted!r} is missing from {origin}.{suggestion(wanted, names)}"
        )
    if len(matches) > 1:
        raise InputError(f"{path}: column {wanted!r} appears {len(matches)} times in {origin}.")
    return matches[0]
