"""A party's records: checked against the study, then encoded with public constants only.

A record's encoding depends on that record alone, so adding or removing one leaves the rest as
they were. Every sensitivity in the package relies on that.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedassay.errors import InputError
from fedassay.nodes.cells import MISSING, Spellings, decimal_mark, read_levels, read_numbers
from fedassay.nodes.tables import Rows, read_rows
from fedassay.study import INPUT_NORM, Party, Study
from fedassay.text import listing


@dataclass(frozen=True)
class Records:
    """All of a party's rows, in file order. `inputs` and `labels` hold the `labelled` ones."""

    ids: list[str]
    row_numbers: list[int]
    labelled: NDArray[np.bool_]
    inputs: NDArray[np.float32]
    labels: NDArray[np.int64]
    missing: dict[str, int]
    clamped: dict[str, int]

    def quality(self) -> dict[str, object]:
        """Exact counts for the party's own report. They never leave it."""
        return {
            "rows": len(self.ids),
            "unlabelled": len(self.ids) - len(self.labels),
            "missing": self.missing,
            "clamped": self.clamped,
        }


def load_records(study: Study, party: Party, title: str) -> Records:
    """Read and encode a party's file, or raise `InputError`. `title` names the party in errors."""
    rows = _read(study, party, title)
    classes = study.label.classes.values()
    meanings = {word: index for index, words in enumerate(classes) for word in words}
    labels = read_levels(rows, study.label.column, meanings, study.label.missing, "label")
    labelled = labels != MISSING
    if not labelled.any():
        raise InputError(
            f"{rows.path}: {title} is empty: no row has a label in column {study.label.column!r}."
        )
    inputs, missing, clamped = _encode(study, rows, party.decimal)
    return Records(
        ids=_ids(rows, study.table.id),
        row_numbers=rows.numbers,
        labelled=labelled,
        inputs=inputs[labelled],
        labels=labels[labelled].astype(np.int64),
        missing={name: count for name, count in missing.items() if count},
        clamped={name: count for name, count in clamped.items() if count},
    )


def _read(study: Study, party: Party, title: str) -> Rows:
    if party.path is None:
        raise InputError(f"The study gives no `path` for {title}, and a simulation needs one.")
    wanted = [study.label.column, *study.features, *filter(None, [study.table.id])]
    where = {column: _one_of(words) for column, words in party.where.items()}
    rows = read_rows(party.path, wanted, header=study.table.columns, where=where)
    if not rows.numbers:
        tests = " and ".join(f"{name} = {listing(words)}" for name, words in party.where.items())
        cause = f"no row has {tests}" if tests else "the file has no data rows"
        raise InputError(f"{rows.path}: {title} is empty: {cause}.")
    if len(rows.numbers) > party.records:
        raise InputError(
            f"{rows.path}: {title} has {len(rows.numbers)} rows, more than the {party.records} "
            "that the study declares. Raise its `records`, which is a public upper bound."
        )
    return rows


def _one_of(words: Sequence[str]) -> Callable[[str], bool]:
    spellings = Spellings(dict.fromkeys(words, 0))
    return functools.cache(lambda cell: spellings.find(cell) is not None)


def _ids(rows: Rows, column: str | None) -> list[str]:
    if column is None:
        return [str(number) for number in rows.numbers]
    found = rows.columns[column]
    if "" in found.cells:
        raise rows.error(column, "", "the id is blank.")
    # Cells are numbered by first use, so the first repeat is where the numbering falls behind.
    repeats = np.flatnonzero(found.codes != np.arange(len(found.codes)))
    if repeats.size:
        again, first = int(repeats[0]), int(found.codes[repeats[0]])
        raise InputError(
            f"{rows.path}, {rows.place(again)}, column {column!r}: duplicate id "
            f"{found.cells[first]!r}, first used in {rows.place(first)}."
        )
    return found.cells


def _encode(
    study: Study, rows: Rows, decimal: str | None
) -> tuple[NDArray[np.float32], dict[str, int], dict[str, int]]:
    """The inputs of every row, with counts of missing and clamped cells by feature.

    A number maps to [-1, 1] and is followed by a missing flag. A category is one-hot less its
    mean, and all zero when missing. Each feature so has norm at most 1, and the whole is scaled
    to norm at most `INPUT_NORM`, which lets one learning rate and one clip suit any table.
    """
    numeric = [name for name, feature in study.features.items() if feature.range]
    decimal = decimal or decimal_mark(rows, numeric)
    inputs = np.zeros((len(rows.numbers), study.inputs), dtype=np.float32)
    missing, clamped = {}, {}
    start = 0
    for name, feature in study.features.items():
        block = inputs[:, start : start + feature.width]
        start += feature.width
        if feature.range:
            low, high = feature.range
            numbers = read_numbers(rows, name, feature.missing, decimal)
            absent = np.isnan(numbers)
            clamped[name] = int(((numbers < low) | (numbers > high)).sum())
            block[:, 0] = np.where(
                absent, 0, (numbers.clip(low, high) - low) / (high - low) * 2 - 1
            )
            block[:, 1] = absent
        else:
            meanings = {level: index for index, level in enumerate(feature.levels or ())}
            levels = read_levels(rows, name, meanings, feature.missing, "level")
            absent = levels == MISSING
            block[~absent, levels[~absent]] = 1
            if feature.width > 1:
                block[~absent] -= 1 / feature.width
        missing[name] = int(absent.sum())
    inputs *= INPUT_NORM / math.sqrt(len(study.features))
    return inputs, missing, clamped
