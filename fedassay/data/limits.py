"""Sizes beyond which a file is refused before it is read. The study-file page lists them."""

from pathlib import Path

from fedassay.errors import InputError

TABLE_BYTES = 2 * 10**9
ARRAY_BYTES = 32 * 10**9
CELLS = 10**9
PIXELS = 80 * 10**6


def require_at_most(path: Path, size: int, most: int, unit: str = "bytes") -> None:
    if size > most:
        raise InputError(
            f"{path}: holds more than {most:,} {unit}, which is the most that fedassay reads. "
            "Export fewer rows or columns."
        )
