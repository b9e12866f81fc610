"""NumPy `.npz` archives, whose arrays are a table's columns and may hold images."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedassay.arrays import Array
from fedassay.errors import InputError
from fedassay.nodes.tables import Column, Rows, Selection
from fedassay.text import listing, suggestion

_CHUNK_NUMBERS = 1 << 21


def read_archive(
    path: Path,
    wanted: Sequence[str],
    images: Mapping[str, tuple[int, ...]],
    selection: Selection,
    *,
    prefix: str,
) -> Iterator[Rows]:
    """The selected rows of the arrays `prefix + name`. `images` gives image arrays' shapes."""
    arrays = _load(path, [*wanted, *selection.where], prefix)
    counts = {prefix + name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        lengths = listing(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"{path}: the arrays differ in their number of rows: {lengths}.")
    for name, array in arrays.items():
        shape = images.get(name, ())
        if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            expected = f"images of shape {list(shape)}" if shape else "one value per row"
            raise InputError(
                f"{path}: array {prefix + name!r} has shape {list(array.shape)}, but the "
                f"study expects {expected}."
            )
        if array.dtype.kind not in ("biuf" if shape else "biufUS"):
            raise InputError(f"{path}: array {prefix + name!r} holds {array.dtype}, not numbers.")
    count = min(counts.values())
    keep = np.arange(count)[selection.first - 1 : selection.last]
    for name, test in selection.where.items():
        keep = keep[np.array([test(cell) for cell in _cells(arrays[name][keep])], dtype=bool)]
    size = 1 + _CHUNK_NUMBERS // (32 * len(arrays) + sum(map(math.prod, images.values())))
    for start in range(0, len(keep), size):
        rows = keep[start : start + size]
        columns = {
            name: Column.of(_cells(arrays[name][rows])) for name in wanted if name not in images
        }
        pixels = {
            name: arrays[name][rows].reshape(len(rows), *shape[:2], -1)
            for name, shape in images.items()
        }
        yield Rows(path, rows + 1, None, columns, pixels)


def _load(path: Path, names: Sequence[str], prefix: str) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in (prefix + name for name in names):
                if key not in archive.files:
                    raise InputError(
                        f"{path}: has no array {key!r}, only {listing(archive.files)}."
                        + suggestion(key, archive.files)
                    )
            return {name: np.asarray(archive[prefix + name]) for name in names}
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read as an .npz archive of plain arrays ({error})."
        ) from None


def _cells(array: Array) -> list[str]:
    cells = array.ravel().tolist()
    return [
        (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
        for cell in cells
    ]
