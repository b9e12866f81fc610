"""What a column of sample data looks like, in terms coarse enough to publish."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

from fedassay.arrays import Array
from fedassay.data.cells import decimal_mark, is_missing, is_number, read_numbers
from fedassay.data.tables import Table, distinct
from fedassay.text import loose

RARE = 10
"""A level with fewer rows than this is not written into a study."""
_MOST_LEVELS = 50
_PERSON = {
    "patient",
    "pat",
    "subject",
    "person",
    "participant",
    "member",
    "mrn",
    "nhs",
    "ssn",
    "pid",
}
_KEY = {"id", "identifier", "uuid", "guid", "key", "index", "unnamed", "mrn", "nhs", "ssn", "pid"}
_NUMBER = {"number", "nbr", "num", "no", "nr", "code"}
_VISIT = {"record", "row", "encounter", "visit", "case", "account"}
_PERSONAL = {"name", "surname", "dob", "birthdate", "phone", "email", "address", "zip", "postcode"}
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}")


def _rounded(number: float, power: int, upward: bool) -> int | float:
    steps = (math.ceil if upward else math.floor)(Decimal(repr(float(number))).scaleb(-power))
    return steps * 10**power if 0 <= power < 15 else float(Decimal(steps).scaleb(power))


def outward(low: float, high: float) -> list[int | float]:
    """A round range around two extremes, each of which is some patient's own number."""
    power = math.floor(math.log10((high - low) / 2))
    return [_rounded(low, power, False), _rounded(high, power, True)]


def bound(count: int) -> int:
    """A round number above a count, which is not to be published exactly."""
    return int(_rounded(count + 1, max(1, len(str(count)) - 2), True))


@dataclass(frozen=True)
class Column:
    """One column of all the sample `tables`."""

    name: str
    tables: Sequence[Table]

    @cached_property
    def _spellings(self) -> Counter[str]:
        counts = Counter[str]()
        for spellings, codes in (distinct(table[self.name]) for table in self.tables):
            for spelling, count in zip(spellings, np.bincount(codes).tolist(), strict=True):
                counts[spelling] += count
        return Counter({x: count for x, count in counts.items() if not is_missing(x)})

    @cached_property
    def counts(self) -> Counter[str]:
        """Rows by level. Spellings that are read as the same go under the commonest."""
        names, counts = dict[str, str](), Counter[str]()
        for spelling, count in self._spellings.most_common():
            counts[names.setdefault(loose(spelling), spelling)] += count
        return counts

    @cached_property
    def words(self) -> list[str]:
        """What stands in the column that is neither a number nor a usual spelling of missing."""
        return [spelling for spelling in self._spellings if not is_number(spelling)]

    @property
    def numeric(self) -> bool:
        """Numbers, but perhaps for a minority of words such as `refused` or `<0.5`."""
        worded = sum(self._spellings[word] for word in self.words)
        many = (
            len(self._spellings) - len(self.words) > RARE and 3 * worded < self._spellings.total()
        )
        return bool(self._spellings) and (many or not worded)

    @cached_property
    def numbers(self) -> Array:
        found = [
            read_numbers(x, self.name, (), partial(decimal_mark, x, x.names), others_missing=True)
            for x in self.tables
        ]
        return (joined := np.concatenate(found))[~np.isnan(joined)]

    @property
    def levels(self) -> list[str]:
        """In an order that says nothing of their counts."""
        common = [level for level, count in self.counts.items() if count >= RARE]
        return sorted(
            common,
            key=lambda x: (
                (0, float(x.replace(",", "."))) if is_number(x) and x.isascii() else (1, x)
            ),
        )

    @cached_property
    def _name_words(self) -> set[str]:
        spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name)
        split = re.sub(
            r"(?i)\b(pat|patient|subject|record|visit|case)(id|no|nr)\b", r"\1 \2", spaced
        )
        return set(re.findall(r"[^\W\d_]+", split.casefold()))

    @property
    def names_patients(self) -> bool:
        words = self._name_words
        named = bool(words & _PERSON) and words <= _PERSON | _KEY | _NUMBER
        return named and len(self.counts) > RARE

    @property
    def is_key(self) -> bool:
        """By its name, or because it numbers the rows."""
        words = self._name_words
        if self.names_patients or (
            words & _VISIT and words & _NUMBER and len(self.counts) > _MOST_LEVELS
        ):
            return True
        if words & _KEY - {"index", "key"} or (words and words <= _KEY):
            return len(self.counts) > _MOST_LEVELS or self.unique
        digits = (
            self.unique
            and len(self.counts) > _MOST_LEVELS
            and all(map(str.isdecimal, self._spellings))
        )
        if not digits:
            return False
        lengths = set(map(len, self._spellings))
        dense = np.ptp(self.numbers) < 2 * sum(map(len, self.tables))
        return bool(dense or (len(lengths) == 1 and min(lengths) >= 6))

    @property
    def unique(self) -> bool:
        """Whether each file has another, non-blank cell in every row."""
        cells = [distinct(table[self.name])[0] for table in self.tables]
        return all(
            len({*x} - {""}) == len(table) for x, table in zip(cells, self.tables, strict=True)
        )

    def unfit(self) -> str | None:
        """Why this should not be a feature, if it should not."""
        if self.is_key:
            return "looks like an identifier"
        if self._name_words & _PERSONAL:
            return "looks like a personal detail"
        rows = self.counts.total()
        if rows - max(self.counts.values(), default=0) < RARE:
            return "hardly varies"
        if self.numeric:
            return None
        if sum(bool(_DATE.match(level)) for level in self.counts) > len(self.counts) / 2:
            return "looks like a date"
        covered = sum(self.counts[level] for level in self.levels)
        if covered < rows / 2 or len(self.levels) > _MOST_LEVELS or max(map(len, self.levels)) > 60:
            return "looks like free text or an identifier"
        return None

    def as_number(self) -> dict[str, object]:
        ends = outward(self.numbers.min(), self.numbers.max())
        return {"range": ends} | ({"others_missing": True} if self.words else {})

    def as_category(self, key: str) -> dict[str, object]:
        rare = len(self.levels) < len(self.counts)
        return {key: self.levels} | ({"others_missing": True} if rare else {})
