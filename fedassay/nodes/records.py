"""A party's records: read in chunks, checked against the study, and encoded."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import digest
from fedassay.errors import InputError
from fedassay.files import read_json, write_json
from fedassay.nodes.archives import read_archive
from fedassay.nodes.cells import MISSING, Spellings, decimal_mark, read_levels
from fedassay.nodes.encoding import Encoder
from fedassay.nodes.tables import Rows, Selection, read_table
from fedassay.sections import Party
from fedassay.study import Study
from fedassay.text import listing

FINGERPRINT = "records.json"


@dataclass(frozen=True)
class Records:
    """All of a party's rows, in file order. `inputs` and `labels` hold the `labelled` ones."""

    ids: list[str]
    row_numbers: NDArray[np.intp]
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
    chunks = functools.partial(_chunks, study, party, title)
    numeric = [name for name, feature in study.features.items() if feature.range]
    encoder = Encoder(
        study, functools.cache(lambda: party.decimal or decimal_mark(chunks(), numeric))
    )
    classes = study.label.classes.values()
    meanings = {word: index for index, words in enumerate(classes) for word in words}
    ids: dict[str, int] = {}
    numbers, labels, inputs = [], [], []
    for rows in chunks():
        labels.append(read_levels(rows, study.label.column, meanings, study.label.missing, "label"))
        inputs.append(encoder.encode(rows)[labels[-1] != MISSING])
        numbers.append(rows.numbers)
        _add_ids(ids, rows, study.table.id)
    if not ids:
        tests = [f"{name} = {listing(words)}" for name, words in party.where.items()]
        tests += [f"a number from {party.rows[0]} to {party.rows[1]}"] if party.rows else []
        cause = f"no row has {' and '.join(tests)}" if tests else "the file has no data rows"
        raise InputError(f"{party.path}: {title} is empty: {cause}.")
    if len(ids) > party.records:
        raise InputError(
            f"{party.path}: {title} has {len(ids)} rows, more than the {party.records} "
            "that the study declares. Raise its `records`, which is a public upper bound."
        )
    every_label = np.concatenate(labels).astype(np.int64)
    if not (labelled := every_label != MISSING).any():
        raise InputError(
            f"{party.path}: {title} is empty: no row has a label in column {study.label.column!r}."
        )
    return Records(
        ids=list(ids),
        row_numbers=np.concatenate(numbers),
        labelled=labelled,
        inputs=np.concatenate(inputs),
        labels=every_label[labelled],
        missing=dict(+encoder.missing),
        clamped=dict(+encoder.clamped),
    )


def remember_records(folder: Path, records: Records) -> None:
    """Keep the records' hash with the party's own results, which are as private as the records."""
    write_json(folder / FINGERPRINT, {"sha256": digest(records.inputs, records.labels).hex()})


def require_same_records(folder: Path, records: Records, party: Party) -> None:
    """A run that went on with other records would give values that describe neither set."""
    path, found = folder / FINGERPRINT, digest(records.inputs, records.labels).hex()
    if path.exists() and read_json(path)["sha256"] != found:
        raise InputError(
            f"{party.path}: has changed since the run in {folder} began. Put the earlier file "
            "back to continue that run, or start a new one."
        )


def _chunks(study: Study, party: Party, title: str) -> Iterator[Rows]:
    if party.path is None:
        raise InputError(f"The study gives no `path` for {title}, and a simulation needs one.")
    wanted = [study.label.column, *study.features, *filter(None, [study.table.id])]
    selection = Selection(
        {column: _one_of(words) for column, words in party.where.items()}, *party.rows or ()
    )
    images = {name: feature.shape for name, feature in study.features.items() if feature.shape}
    if party.path.suffix.lower() == ".npz":
        return read_archive(party.path, wanted, images, selection, prefix=party.prefix)
    if images or party.prefix:
        raise InputError(f"{party.path}: images and `prefix` need an .npz file.")
    return read_table(party.path, wanted, selection, header=study.table.columns)


def _one_of(words: Sequence[str]) -> Callable[[str], bool]:
    spellings = Spellings(dict.fromkeys(words, 0))
    return functools.cache(lambda cell: spellings.find(cell) is not None)


def _add_ids(ids: dict[str, int], rows: Rows, column: str | None) -> None:
    """Extend `ids`, which maps each id to the number of its row."""
    numbers = rows.numbers.tolist()
    if column is None:
        ids.update(zip(map(str, numbers), numbers, strict=True))
        return
    found = rows.columns[column]
    if "" in found.cells:
        raise rows.error(column, "", "the id is blank.")
    for index, (code, number) in enumerate(zip(found.codes.tolist(), numbers, strict=True)):
        if (first := ids.setdefault(found.cells[code], number)) != number:
            raise InputError(
                f"{rows.path}, {rows.place(index)}, column {column!r}: duplicate id "
                f"{found.cells[code]!r}, first used in row {first}."
            )
