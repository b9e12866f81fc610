"""Text as people save and type it: encodings, loose spellings and near misses."""

import codecs
import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from fedassay.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark is a prefix of this one.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "gzip-compressed",
    b"PAR1": "a Parquet file",
}
_LARGEST_DOCUMENT = 16 * 10**6
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]{1,20}([.,]0+|\.[0-9]{1,20}|,[0-9]{1,2})?")


def read_text(path: Path) -> str:
    """Read a file that people write, such as a study or a certificate."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_DOCUMENT + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', error)}).") from None
    if len(raw) > _LARGEST_DOCUMENT:
        raise InputError(
            f"{path}: is larger than {_LARGEST_DOCUMENT:,} bytes. Is it the right file?"
        )
    return as_text(raw, path)


def as_text(raw: bytes, path: Path) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with every line end as a newline."""
    for magic, kind in _BINARY_FORMATS.items():
        if raw.startswith(magic):
            raise InputError(f"{path}: the file is {kind}, not text. Save it as plain text.")
    try:
        text = _decode(raw)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not valid {error.encoding}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: the file holds NUL bytes, so it is not text. Save it as UTF-8.")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\x1a")


def _decode(raw: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    if raw[:2].count(0) == 1:
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be")
    for encoding in ("utf-8", "cp1252"):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return raw.decode("latin-1")


def loose(text: str) -> str:
    """A key shared by spellings that differ in case, spacing, or as `1.0` does from `1`."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if _PLAIN_NUMBER.fullmatch(key):
        return f"{Decimal(key.replace(',', '.')).normalize() + 0:f}"
    return key


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence ` Did you mean 'x'?`, or nothing when no known word is near."""
    by_key = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_key, n=1)
    return f" Did you mean {by_key[nearest[0]]!r}?" if nearest else ""


def listing(words: Iterable[object], most: int = 12) -> str:
    """Words joined by commas, cut short when there are many."""
    names = [str(word) for word in words]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def require_one_of(argument: str, given: object, known: Sequence[str]) -> None:
    if not (isinstance(given, str) and given in known):
        raise InputError(
            f"`{argument}` is {given!r}, not one of {listing(known)}."
            + suggestion(str(given), known)
        )


def printable(text: str | None, most: int | None = 500) -> str:
    """Another party's words, made safe to show in a terminal or a log."""
    return "".join(letter if letter.isprintable() else " " for letter in (text or "")[:most])
