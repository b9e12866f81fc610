"""What a cell means: a level, a number, or nothing."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedassay.nodes.tables import Rows
from fedassay.text import listing, loose

MISSING = -1

_USUAL_MISSING = {
    "",
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "\\n",
}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
# The typographic minus, and the full-width forms of East Asian keyboards.
_AS_ASCII = {0x2212: "-"} | {0xFEE0 + ord(char): char for char in "0123456789+-.,"}
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Spellings:
    """Finds what a cell stands for: by its exact spelling, or else by one loose match."""

    def __init__(self, meanings: Mapping[str, int]) -> None:
        self._exact = meanings
        self._loose: dict[str, int | None] = {}
        for spelling, meaning in meanings.items():
            key = loose(spelling)
            self._loose[key] = meaning if self._loose.get(key, meaning) == meaning else None

    def find(self, cell: str) -> int | None:
        return self._exact[cell] if cell in self._exact else self._loose.get(loose(cell))


def read_levels(
    rows: Rows, column: str, meanings: Mapping[str, int], missing: Sequence[str], noun: str
) -> NDArray[np.intp]:
    """Each row's meaning, or `MISSING`. A declared level wins over a usual spelling of missing."""
    spellings = Spellings({**dict.fromkeys(missing, MISSING), **meanings})

    def read(cell: str) -> int:
        meaning = spellings.find(cell)
        if meaning is not None:
            return meaning
        if loose(cell) in _USUAL_MISSING:
            return MISSING
        raise rows.error(
            column,
            cell,
            f"unknown {noun} {cell!r}. The study lists {listing(meanings)}; add it there, "
            "or to `missing` if it means unknown.",
        )

    found = rows.columns[column]
    return np.array([read(cell) for cell in found.cells], dtype=np.intp)[found.codes]


def decimal_mark(rows: Rows, columns: Sequence[str]) -> str:
    """The file's decimal mark, from its first number that can be read in one way only."""
    doubtful: dict[str, tuple[str, str]] = {}
    for column in columns:
        for cell in rows.columns[column].cells:
            mark = "," if "," in cell else "." if "." in cell else None
            if mark and _NUMBER.fullmatch(cell):
                if not _MAYBE_THOUSANDS.fullmatch(cell):
                    return mark
                doubtful.setdefault(mark, (column, cell))
    mark = "," if "," in doubtful else "." if rows.delimiter == ";" else ""
    if mark in doubtful:
        column, cell = doubtful[mark]
        raise rows.error(
            column,
            cell,
            f"{cell!r} could have decimals or thousands. Remove thousands separators, or set "
            f'decimal = "{mark}" beside this party\'s path.',
        )
    return "."


def read_numbers(
    rows: Rows, column: str, missing: Sequence[str], decimal: str
) -> NDArray[np.float64]:
    """Each row's number, or NaN where it is missing."""
    absent = _USUAL_MISSING | {loose(spelling) for spelling in missing}
    other_mark = "," if decimal == "." else "."

    def read(cell: str) -> float:
        text = cell.translate(_AS_ASCII)
        if _NUMBER.fullmatch(text) and other_mark not in text:
            number = float(text.replace(",", "."))
            if math.isfinite(number):
                return math.nan if missing and loose(repr(number)) in absent else number
            cause = "is infinite"
        elif loose(cell) in absent:
            return math.nan
        elif text.lstrip("+-").casefold() in ("inf", "infinity", "\N{INFINITY}"):
            cause = "is infinite"
        elif _NUMBER.fullmatch(text):
            cause = f"is not a number in a file whose decimal mark is {decimal!r}"
        else:
            cause = "is not a number"
        raise rows.error(
            column, cell, f"{cell!r} {cause}. Correct it, or add it to this feature's `missing`."
        )

    found = rows.columns[column]
    return np.array([read(cell) for cell in found.cells], dtype=np.float64)[found.codes]
