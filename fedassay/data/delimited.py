"""Delimited text.

Python's `csv` defines how a file is read, and says what is wrong with one. Arrow reads the usual,
regular file many times faster, and is used only where the two must agree.
"""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedassay.data.headers import TITLE_ROWS, find_header, names_found
from fedassay.data.tables import Table, threads
from fedassay.errors import InputError
from fedassay.text import as_text, loose

_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 1 << 20
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")


def read_delimited(
    path: Path, raw: bytes, needed: Sequence[str], header: Sequence[str] | None
) -> Table:
    """`header` names the columns of a file that has no header line."""
    text = raw if _is_plain_utf8(raw) else as_text(raw, path).encode(errors="replace")
    delimiter = _delimiter(text, needed, header)
    first = list(itertools.islice(_split(path, text, delimiter), TITLE_ROWS + 1))
    if header is None:
        skipped = 1 + find_header(path, [cells for _, cells in first[:TITLE_ROWS]], needed)
        names = [name.strip() for name in first[skipped - 1][1]]
    else:
        names = list(header)  # The file may have that header after all.
        skipped = sum(list(map(loose, cells)) == list(map(loose, names)) for _, cells in first[:1])

    def rows(start: int = 0) -> Iterator[tuple[int, list[str]]]:
        return itertools.islice(_split(path, text, delimiter), skipped + start, None)

    table = _by_arrow(path, text, delimiter, names, first[skipped][0]) if first[skipped:] else None
    if table is None:
        origin = "the header" if header is None else "[table] columns"
        table = Table.of_rows(path, names, list(_regular(path, rows(), names, origin)))
    return replace(table, line=lambda number: next(rows(number - 1))[0], delimiter=delimiter)


def _is_plain_utf8(raw: bytes) -> bool:
    """Whether decoding could be skipped, which for a large file saves a fifth of the time."""
    if b"\0" in raw or raw.endswith(b"\x1a"):
        return False
    bounds = pa.py_buffer(np.array([0, len(raw)]))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, pa.py_buffer(raw)]).validate(
            full=True
        )
    except pa.ArrowInvalid:
        return False
    return True


def _lines(text: bytes) -> Iterator[re.Match[bytes]]:
    return _LINE.finditer(text, len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8))


def _by_arrow(
    path: Path, text: bytes, delimiter: str, names: Sequence[str], first_line: int
) -> Table | None:
    content = pa.py_buffer(text)[
        next(itertools.islice(_lines(text), first_line - 1, None)).start() :
    ]
    quoted, keys = b'"' in text, list(map(str, range(len(names))))
    with threads() as pool:
        plain = pool.submit(lambda: not quoted or _quotes_are_plain(content, delimiter))
        try:
            read = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(block_size=1 << 22, column_names=keys),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = list(pool.map(pa.ChunkedArray.combine_chunks, read.columns))
    return (
        Table(path, names, columns, np.arange(len(read))).without_blank_rows()
        if plain.result()
        else None
    )


def _quotes_are_plain(content: pa.Buffer, delimiter: str) -> bool:
    """Whether quotes only ever enclose whole cells. Arrow lets a stray one swallow rows."""
    octets, edge, seen = np.frombuffer(content, np.uint8), np.zeros(256, bool), 0
    edge[list(f'{delimiter}\r\n"'.encode())] = True
    for start in range(0, len(octets), _BLOCK_BYTES):
        quotes = start + np.flatnonzero(octets[start : start + _BLOCK_BYTES] == ord('"'))
        opening, closing = quotes[seen % 2 :: 2], quotes[1 - seen % 2 :: 2]
        if not edge[octets.take(np.concatenate([opening - 1, closing + 1]), mode="clip")].all():
            return False
        seen += len(quotes)
    return seen % 2 == 0


def _regular(
    path: Path, rows: Iterator[tuple[int, list[str]]], names: Sequence[str], origin: str
) -> Iterator[list[str]]:
    """Each data row, once it is known to have a cell for each name."""
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    for number, (line, cells) in enumerate(rows, start=1):
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} (line {line}): {len(cells)} cells, but {origin} has "
                f"{len(names)}. Look for a stray delimiter or quote, a footer, or a cut-off file."
            )
        yield cells


def _delimiter(text: bytes, needed: Sequence[str], header: Sequence[str] | None) -> str:
    """The delimiter under which one of the first lines looks most like what the study expects."""
    lines = [line[0].decode().rstrip("\r\n") for line in itertools.islice(_lines(text), TITLE_ROWS)]

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [[cell.strip('" ') for cell in line.split(delimiter)] for line in lines] or [[]]
        if header is not None:
            return sum(len(row) == len(header) for row in rows), max(map(len, rows))
        return max(names_found(row, needed) for row in rows), max(map(len, rows))

    return max(_DELIMITERS, key=fit)


def _split(path: Path, text: bytes, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    lines = (line[0].decode() for line in _lines(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Look for a stray quote.") from None
