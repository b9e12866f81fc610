"""NumPy `.npz` archives, whose arrays are a table's columns and may hold images."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedassay.arrays import Array
from fedassay.data import limits
from fedassay.data.tables import Cells, Table, as_cells
from fedassay.errors import InputError
from fedassay.text import listing, suggestion


def read_archive(path: Path, needed: Sequence[str], prefix: str) -> Table:
    """The arrays `prefix + name`. One with more than a value per row is kept as a stack."""
    arrays = _load(path, needed, prefix)
    counts = {prefix + name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        lengths = listing(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"{path}: the arrays differ in their number of rows: {lengths}.")
    count = min(counts.values())
    stacks = {name: array for name, array in arrays.items() if array.size > count}
    for name, array in arrays.items():
        if array.dtype.kind not in ("biuf" if name in stacks else "biufUS"):
            raise InputError(f"{path}: array {prefix + name!r} holds {array.dtype}, not numbers.")
    names = [name for name in arrays if name not in stacks]
    columns = [_cells(arrays[name]) for name in names]
    return Table(path, names, columns, np.arange(1, count + 1), stacks=stacks)


def _load(path: Path, names: Sequence[str], prefix: str) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            size = sum(member.file_size for member in archive.zip.infolist()) if archive.zip else 0
            limits.require_at_most(path, size, limits.ARRAY_BYTES)
            for key in (prefix + name for name in names):
                if key not in archive.files:
                    raise InputError(
                        f"{path}: has no array {key!r}, only {listing(archive.files)}."
                        + suggestion(key, archive.files)
                    )
            return {name: np.asarray(archive[prefix + name]) for name in names}
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read as an .npz archive of plain arrays ({error})."
        ) from None


def _cells(array: Array) -> Cells:
    cells = array.ravel().tolist()
    return as_cells([x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in cells])
