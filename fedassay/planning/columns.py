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
from fedassay.errors import InputError
from fedassay.text import loose

RARE = 10
"""A level with fewer patients than this is not written into a study."""
_MOST_LEVELS, _MOST_NUMBERED = 50, 20
_PERSON = {"patient", "pat", "subject", "subj", "usubj", "person", "participant", "member"}
_PERSON_KEY = {"mrn", "nhs", "ssn", "pid"}
_KEY = {"id", "identifier", "uuid", "guid", "key", "index", "unnamed"} | _PERSON_KEY
_NUMBER = {"number", "nbr", "num", "no", "nr", "code"}
_VISIT = {"record", "row", "encounter", "visit", "case", "account"}
_PERSONAL = {"name", "surname", "dob", "birthdate", "phone", "email", "address", "zip", "postcode"}
_MAY_BE_A_LEVEL = ("none", "-")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}")


def is_blank(cell: str) -> bool:
    """Missing, and not by a spelling that may well be a finding, such as `None`."""
    return is_missing(cell) and loose(cell) not in _MAY_BE_A_LEVEL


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
    patient: str | None = None
    decimal: str | None = None

    @cached_property
    def _spellings(self) -> Counter[str]:
        counts = Counter[str]()
        for spellings, codes in (distinct(table[self.name]) for table in self.tables):
            for spelling, count in zip(spellings, np.bincount(codes).tolist(), strict=True):
                counts[spelling] += count
        return Counter({x: count for x, count in counts.items() if not is_blank(x)})

    @cached_property
    def _people(self) -> Counter[str]:
        """Patients by loose spelling. Without a column that names them, each row is one."""
        people = Counter[str]()
        for table in self.tables:
            spellings, codes = distinct(table[self.name])
            keys, merged = np.unique(
                np.array(list(map(loose, spellings)), object), return_inverse=True
            )
            who = distinct(table[self.patient])[1] if self.patient else np.arange(len(table))
            pairs = np.unique(merged[codes] * len(table) + who)
            people.update(dict(zip(keys, np.bincount(pairs // len(table)).tolist(), strict=True)))
        return people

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
        return [
            spelling
            for spelling in self._spellings
            if not (is_number(spelling) or is_missing(spelling))
        ]

    @property
    def numeric(self) -> bool:
        """Numbers, but perhaps for a minority of words such as `refused` or `<0.5`."""
        worded = sum(self._spellings[word] for word in self.words)
        many = (
            len(self._spellings) - len(self.words) > RARE and 3 * worded < self._spellings.total()
        )
        return any(map(is_number, self._spellings)) and (many or not worded)

    @cached_property
    def numbers(self) -> Array:
        found = [
            read_numbers(x, self.name, (), partial(self._mark, x), others_missing=True)
            for x in self.tables
        ]
        return (joined := np.concatenate(found))[~np.isnan(joined)]

    def _mark(self, table: Table) -> str:
        try:
            return self.decimal or decimal_mark(table, [self.name])
        except InputError:  # Another column may settle the doubt.
            return decimal_mark(table, table.names)

    @cached_property
    def levels(self) -> list[str]:
        """In an order that says nothing of their counts."""
        common = [x for x in self.counts if self._people[loose(x)] >= RARE]
        common = [x for x in common if not (self.numeric and is_missing(x))]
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
            r"(?i)\b(pat|patient|subject|u?subj|record|visit|case)(id|no|nr)\b", r"\1 \2", spaced
        )
        return set(re.findall(r"[^\W\d_]+", split.casefold()))

    @property
    def names_patients(self) -> bool:
        words = self._name_words
        named = bool(words & (_PERSON | _PERSON_KEY)) and words <= _PERSON | _KEY | _NUMBER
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
        blank = 0 if self.numeric else sum(map(len, self.tables)) - rows
        if rows + blank - max([blank, *self.counts.values()]) < RARE:
            return "hardly varies"
        if self.numeric:
            return None if np.ptp(self.numbers) else "hardly varies"
        if sum(bool(_DATE.match(level)) for level in self.counts) > len(self.counts) / 2:
            return "looks like a date"
        stems = Counter(x.rstrip("0123456789") for x in self.counts if x[-1].isdigit())
        if max(stems.values(), default=0) > _MOST_NUMBERED:
            return "looks like an identifier"
        covered = sum(self.counts[level] for level in self.levels)
        if covered < rows / 2 or len(self.levels) > _MOST_LEVELS or max(map(len, self.levels)) > 60:
            return "looks like free text or an identifier"
        return None

    def as_number(self) -> dict[str, object]:
        ends = outward(self.numbers.min(), self.numbers.max())
        return {"range": ends} | ({"others_missing": True} if self.words else {})

    def as_category(self, key: str) -> dict[str, object]:
        rare = any(x not in self.levels and not is_missing(x) for x in self.counts)
        return {key: self.levels} | ({"others_missing": True} if rare else {})
