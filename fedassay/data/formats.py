"""Opening a table by what the file is, whatever its name says."""

import gzip
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedassay.data import limits
from fedassay.data.archives import read_archive
from fedassay.data.delimited import read_delimited
from fedassay.data.headers import TITLE_ROWS, find_header, names_found
from fedassay.data.images import list_images
from fedassay.data.tables import Table
from fedassay.errors import InputError
from fedassay.sections import Holding
from fedassay.text import listing, loose

_ZIP, _OLD_EXCEL, _GZIP, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1"
_DAMAGED = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def open_table(
    path: Path, needed: Sequence[str], holding: Holding, header: Sequence[str] | None = None
) -> Table:
    """All of a file's rows and columns. The `needed` names tell a header from a title."""
    try:
        if path.is_dir():
            return list_images(path)
        with path.open("rb") as file:
            magic = file.read(4)
        if path.suffix.lower() == ".npz":
            return read_archive(path, needed, holding.prefix)
        if holding.prefix:
            raise InputError(f"{path}: `prefix` needs an .npz file.")
        if magic in (_ZIP, _OLD_EXCEL):
            return _workbook(path, needed, holding.sheet, header)
        if magic == _PARQUET:
            return _parquet(path)
        limits.require_at_most(path, path.stat().st_size, limits.TABLE_BYTES)
        raw = _gunzipped(path) if magic.startswith(_GZIP) else path.read_bytes()
        return read_delimited(path, raw, needed, header)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, *_DAMAGED) as error:
        raise InputError(
            f"{path}: cannot be read ({getattr(error, 'strerror', None) or error})."
        ) from None


def _gunzipped(path: Path) -> bytes:
    with gzip.open(path) as file:
        while file.read(1 << 24):  # Measured first, so that a bomb fills no memory.
            limits.require_at_most(path, file.tell(), limits.TABLE_BYTES)
        file.seek(0)
        return file.read()


def _parquet(path: Path) -> Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        cells = file.metadata.num_rows * file.metadata.num_columns
        limits.require_at_most(path, cells, limits.CELLS, "cells")
        return from_arrow(path, file.read()).without_blank_rows()


def from_arrow(path: Path, read: pa.Table) -> Table:
    names, columns = [], []
    for name, column in zip(read.column_names, read.columns, strict=True):
        try:
            columns.append(pc.fill_null(column.cast(pa.string()), "").combine_chunks())
            names.append(name)
        except pa.ArrowException:
            continue  # Lists and the like, which no study can use.
    return Table(path, names, columns, np.arange(1, len(read) + 1))


def _workbook(
    path: Path, needed: Sequence[str], sheet: str | None, header: Sequence[str] | None
) -> Table:
    import python_calamine

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limits.require_at_most(path, size, limits.TABLE_BYTES)
    try:
        with path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        titles = [x for x in book.sheet_names if sheet is None or loose(x) == loose(sheet)]
        sheets = {
            title: _filled_rows(book.get_sheet_by_name(title).to_python(False)) for title in titles
        }
    except python_calamine.CalamineError as error:
        raise InputError(f"{path}: is not a workbook that can be read ({error}).") from None
    if not sheets:
        raise InputError(f"{path}: has no sheet {sheet!r}, only {listing(book.sheet_names)}.")
    fits = {
        title: max(
            (1 if header else names_found(row, needed) for _, row in rows[:TITLE_ROWS]), default=0
        )
        for title, rows in sheets.items()
    }
    best = [title for title, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]]:
        raise InputError(
            f"{path}: sheets {listing(best)} all fit the study. Name one with `sheet`."
        )
    lines, rows = ([each[part] for each in sheets[best[0]]] for part in (0, 1))
    at = -1 if header else find_header(path, rows[:TITLE_ROWS], needed)
    table = Table.of_rows(path, header or [name.strip() for name in rows[at]], rows[at + 1 :])
    return replace(table, line=lambda number: int(lines[at + number]))


def _filled_rows(rows: Sequence[Sequence[object]]) -> list[tuple[Any, Any]]:
    """Each row that is not blank as text, after its number in the sheet."""
    texts = ([_cell_text(cell) for cell in row] for row in rows)
    return [(line, row) for line, row in enumerate(texts, start=1) if any(map(str.strip, row))]


def _cell_text(cell: object) -> str:
    """A workbook keeps every number as a float, ids included."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
