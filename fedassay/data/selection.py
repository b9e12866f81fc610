"""A party's own rows of a file, under the study's names and codes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedassay.data.cells import Spellings
from fedassay.data.formats import open_table
from fedassay.data.headers import position
from fedassay.data.images import FILE, FOLDER
from fedassay.data.tables import Table, as_cells, distinct
from fedassay.errors import InputError, Problems
from fedassay.sections import Holding
from fedassay.study import Study
from fedassay.text import listing


def _own_names(study: Study, holding: Holding) -> dict[str, str]:
    """The file's name for each of the study's columns, where that is another."""
    own = {name: theirs for theirs, name in holding.rename.items()}
    if holding.path and holding.path.is_dir() and study.image:
        listed = {study.label.column: FOLDER, next(iter(study.features)): FILE}
        return listed | ({study.table.id: FILE} if study.table.id else {}) | own
    return own


def own_rows(study: Study, holding: Holding, title: str, wanted: Sequence[str]) -> Table:
    if holding.path is None:
        raise InputError(f"The study gives no `path` for {title}, and a simulation needs one.")
    own = _own_names(study, holding)
    needed = [own.get(name, name) for name in (*wanted, *holding.where)]
    table = open_table(holding.path, needed, holding, study.table.columns)
    first, last = holding.rows or (1, len(table))
    keep = (first <= table.numbers) & (table.numbers <= last)
    for name, words in holding.where.items():
        chosen = Spellings(dict.fromkeys(words, 0)).find
        keep &= table.read(own.get(name, name), chosen) == 0
    if not keep.any():
        tests = [f"{name} = {listing(words)}" for name, words in holding.where.items()]
        tests += [f"a number from {first} to {last}"] if holding.rows else []
        cause = f"no row has {' and '.join(tests)}" if tests else "the file has no data rows"
        raise InputError(f"{holding.path}: {title} is empty: {cause}.")
    return table.where(keep)


def in_study_terms(
    table: Table, study: Study, holding: Holding, wanted: Sequence[str], problems: Problems
) -> Table:
    """The `wanted` columns that the file has, and then its others."""
    own, places, stacks = _own_names(study, holding), dict[str, int](), {}
    for name in wanted:
        with problems:
            if (stack := table.stacks.get(own.get(name, name))) is None:
                places[name] = position(table.path, table.names, own.get(name, name))
            elif name in study.features and study.image:
                stacks[name] = stack
            else:
                raise InputError(
                    f"{table.path}: array {name!r} has shape {list(stack.shape)}, but the study "
                    "expects one value per row."
                )
    firsts: dict[int, str] = {}
    for name, place in places.items():
        if (first := firsts.setdefault(place, name)) != name and not table.path.is_dir():
            raise InputError(
                f"{table.path}: the study's {first!r} and {name!r} are the same column."
            )
    columns = {name: table.columns[place] for name, place in places.items()}
    for name, codes in holding.codes.items():
        if name not in (study.label.column, *study.features):
            raise InputError(f"`codes` has {name!r}, which is not the study's label or a feature.")
        if name in columns:
            known, meanings = (
                Spellings(dict(zip(codes, range(len(codes)), strict=True))),
                list(codes.values()),
            )
            spellings, rows = distinct(columns[name])
            mapped = [x if (at := known.find(x)) is None else meanings[at] for x in spellings]
            columns[name] = as_cells(mapped).take(np.asarray(rows))
    for place, name in enumerate(table.names):
        if name and place not in firsts and name not in wanted:
            columns.setdefault(name, table.columns[place])
    return replace(table, names=list(columns), columns=list(columns.values()), stacks=stacks)
