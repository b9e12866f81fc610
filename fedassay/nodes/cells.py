"""What a cell means: a level, a number, or nothing."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedassay.errors import InputError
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
_PLAIN = {mark: re.compile(_NUMBER.pattern.replace(".,", mark), re.IGNORECASE) for mark in ".,"}
_ADVICE = "Correct it, or add it to this feature's `missing`."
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


def decimal_mark(chunks: Iterable[Rows], columns: Sequence[str]) -> str:
    """The file's decimal mark, from its first number that can be read in one way only."""
    doubtful: dict[str, InputError] = {}
    for rows, column in ((rows, column) for rows in chunks for column in columns):
        for cell in rows.columns[column].cells:
            mark = "," if "," in cell else "." if "." in cell else None
            if not (mark and _NUMBER.fullmatch(cell)):
                continue
            if not _MAYBE_THOUSANDS.fullmatch(cell):
                return mark
            if mark not in doubtful and (mark == "," or rows.delimiter == ";"):
                doubtful[mark] = rows.error(
                    column,
                    cell,
                    f"{cell!r} could have decimals or thousands. Remove thousands separators, or "
                    f'set decimal = "{mark}" beside this party\'s path.',
                )
    for error in doubtful.values():
        raise error
    return "."


def read_numbers(
    rows: Rows, column: str, missing: Sequence[str], decimal: Callable[[], str]
) -> NDArray[np.float64]:
    """Each row's number, or NaN where it is missing. `decimal` is asked only if it matters."""
    found, absent = rows.columns[column], _USUAL_MISSING | {loose(word) for word in missing}
    joined = "".join(found.cells).translate(_AS_ASCII)
    mark = decimal() if "." in joined or "," in joined else "."
    plain = _PLAIN[mark].fullmatch

    def read(cell: str) -> float:
        if plain(text := cell) or plain(text := cell.translate(_AS_ASCII)):
            return float(text.replace(",", "."))
        if loose(cell) in absent:
            return math.nan
        if text.lstrip("+-").casefold() in ("inf", "infinity", "\N{INFINITY}"):
            return math.inf
        cause = f" in a file whose decimal mark is {mark!r}" if _NUMBER.fullmatch(text) else ""
        raise rows.error(column, cell, f"{cell!r} is not a number{cause}. {_ADVICE}")

    numbers = np.array([read(cell) for cell in found.cells], dtype=np.float64)
    codes = [float(word.replace(",", ".")) for word in missing if _NUMBER.fullmatch(word)]
    numbers[np.isin(numbers, codes)] = math.nan
    for index in np.flatnonzero(np.isinf(numbers))[:1]:
        raise rows.error(
            column, found.cells[index], f"{found.cells[index]!r} is infinite. {_ADVICE}"
        )
    return numbers[found.codes]
