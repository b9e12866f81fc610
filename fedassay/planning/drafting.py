"""A commented study, drafted from sample files."""

import itertools
import json
import os
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedassay.data.cells import Spellings, is_missing
from fedassay.data.formats import open_table
from fedassay.data.headers import position
from fedassay.data.tables import Table, distinct
from fedassay.errors import InputError
from fedassay.planning.columns import RARE, Column, bound, is_blank
from fedassay.sections import Holding
from fedassay.text import listing, loose, printable, suggestion

PUBLIC = (
    "Everything in a study is public. Its ranges, levels and counts were read from your data: they "
    "are rounded outward, but no epsilon covers them. Check them, or replace them from a codebook, "
    "before you share it."
)
_SITE_COLUMNS = ("site", "hospital", "centre", "center", "clinic", "institution")
_MOST_CLASSES, _SPLIT_SITES = 20, 3


@dataclass(frozen=True)
class Choices:
    """What the user said. Only the label is always needed."""

    label: str
    validator: str | None = None
    site: str | None = None
    id: str | None = None
    patient: str | None = None
    exclude: Sequence[str] = ()
    regression: bool | None = None
    holding: Holding = field(default_factory=Holding)


@dataclass
class Draft:
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was decided for the user, to be shown."""

    def table(self, name: str, keys: Mapping[str, object], comment: str = "") -> None:
        self.lines += ["", *(f"# {line}" for line in comment.splitlines()), f"[{name}]"]
        self.lines += [f"{_key(key)} = {_toml(value)}" for key, value in keys.items() if value]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(x)}' for key, x in value.items())} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def draft(paths: Sequence[Path], out: Path, choices: Choices) -> Draft:
    tables = [open_table(path, [choices.label], choices.holding) for path in paths]
    for table in tables:
        if not len(table) or table.read(choices.label, is_missing).all():
            raise InputError(f"{table.path}: no row has a label in column {choices.label!r}.")
        if table.path.suffix.lower() == ".npz" or table.path.is_dir():
            raise InputError(f"{table.path}: init reads tables. Write this study by hand.")
    first, made = tables[0], Draft()

    def named(name: str | None) -> str | None:
        return name and first.names[position(first.path, first.names, name)]

    label, site = named(choices.label) or "", named(choices.site)
    if site is None and len(tables) == 1:
        site = next((name for name in first.names if loose(name) in _SITE_COLUMNS), None)
    spelled = [Counter(map(loose, table.names)) for table in tables]
    shared = [x for x in first.names if x and all(each[loose(x)] == 1 for each in spelled)]
    # Rows without a label are never used, and one may be a line of totals.
    used = [table.where(~table.read(label, is_blank)) for table in tables]
    names = [name for name in shared if name not in (label, site)]
    patient = named(choices.patient) or next(
        (x for x in names if Column(x, used).names_patients), None
    )
    columns = {
        name: Column(name, used, patient, choices.holding.decimal) for name in [label, *names]
    }
    others = [columns[name] for name in names]
    row_id = named(choices.id) or next(
        (x.name for x in others if x.is_key and Column(x.name, tables).unique), None
    )
    left_out = dict.fromkeys(
        (x for x in first.names if x and x not in shared), "is not once in every file"
    )
    left_out |= {named(x) or "": "was excluded" for x in choices.exclude if x not in left_out}
    features = {}
    for column in (x for x in others if x.name not in (*left_out, patient, row_id)):
        if cause := column.unfit():
            left_out[column.name] = cause
        else:
            features[column.name] = (
                column.as_number() if column.numeric else column.as_category("levels")
            )
    if not features:
        causes = listing(f"{name} {cause}" for name, cause in left_out.items())
        raise InputError(f"{first.path}: no column can be a feature: {causes}.")
    outcome = _label(columns[label], choices.regression)
    parties = _parties(tables, out, site, patient, choices.validator, made)
    for keys in parties.values():
        keys |= choices.holding.model_dump(exclude_defaults=True)

    made.lines += [*textwrap.wrap(PUBLIC, 98, initial_indent="# ", subsequent_indent="# "), ""]
    made.lines.append(f"name = {_toml(out.stem)}")
    unit = "All rows of one `patient` are protected together." if patient else _NO_PATIENT
    made.table(
        "table", {"id": row_id, "patient": patient}, f"`id` names a record in the results.\n{unit}"
    )
    made.table(
        "label",
        {"column": label, **outcome},
        "What the model predicts: `classes`, or a number in a `range`.",
    )
    made.table("features", features, _FEATURES)
    made.lines += [f"# Left out: {printable(name)} {cause}." for name, cause in left_out.items()]
    most = max(keys["records"] for keys in parties.values())
    delta = float(f"1e-{max(5, len(str(most)) + 1)}")
    made.table("training", {"epsilon": 4.0, "delta": delta}, _EPSILON)
    made.table("validation", {"protection": "mpc", "epsilon": 1.0, "delta": delta}, _VALIDATION)
    for number, (name, keys) in enumerate(parties.items()):
        if number:
            made.table(f"sites.{_key(name)}", keys)
        else:
            made.table(
                "validator",
                {"name": name, **keys},
                "`records` is a public upper bound on a party's rows.",
            )
    task = f"{len(outcome['classes'])} classes" if "classes" in outcome else "a number"
    made.notes[:0] = [
        f"It predicts {label} ({task}) from {len(features)} features, at {len(parties) - 1} sites.",
        f"Rows with the same {patient} are one patient."
        if patient
        else "Each row is taken to be another patient. If not, pass --patient.",
    ]
    if worded := [name for name in features if columns[name].numeric and columns[name].words]:
        made.notes.append(f"Text among the numbers is read as missing in: {listing(worded)}.")
    for cause in dict.fromkeys(left_out.values()):
        which = listing(name for name in left_out if left_out[name] == cause)
        made.notes.append(f"Left out, as each {cause}: {which}.")
    if unlabelled := sum(map(len, tables)) - sum(map(len, used)):
        made.notes.append(f"{unlabelled} rows have no label, and will not be used.")
    if "others_missing" in outcome:
        made.notes.append("A label that is rare or unreadable counts as unknown.")
    keys_left = (x for x in others if left_out.get(x.name) == "looks like an identifier")
    if not patient and (repeats := [x.name for x in keys_left if not x.unique]):
        made.notes.append(
            f"CAUTION: {listing(repeats)} repeats. If it names patients, pass it as --patient, or "
            "a patient with many rows will not be protected."
        )
    return made


_NO_PATIENT = 'If a patient can have several rows, add: patient = "COLUMN"'
_FEATURES = f"""\
Remove any column that is known only after the outcome.
A number outside its `range` is clamped. List codes such as 999 in `missing`, and narrow the range.
Levels with fewer than {RARE} patients are left out. `others_missing` reads them, or text among
numbers such as <5, as missing. To give such text a number, map it in a party's `codes`."""
_EPSILON = "Epsilon is what each site spends. Lower is more private, and gives noisier results."
_VALIDATION = "What the validator spends. `fedassay check` says whether the noise will be too much."


def _label(column: Column, regression: bool | None) -> dict[str, Any]:
    if regression is None:
        whole = column.numeric and bool((column.numbers % 1 == 0).all())
        regression = column.numeric and len(column.counts) > (_MOST_CLASSES if whole else RARE)
    if regression and column.numeric and len(set(column.numbers.tolist())) > 1:
        return column.as_number()
    if not regression and len(column.levels) > 1:
        return column.as_category("classes")
    need = "numbers that vary" if regression else f"two classes with at least {RARE} rows each"
    raise InputError(f"{column.tables[0].path}: the label {column.name!r} needs {need}.")


def _parties(
    tables: Sequence[Table],
    out: Path,
    site: str | None,
    patient: str | None,
    validator: str | None,
    made: Draft,
) -> dict[str, dict[str, Any]]:
    """Each party's keys by its name, with the validator first."""
    found: list[tuple[str, Table, dict[str, Any]]] = []
    for table in tables:
        if site:
            levels = Column(site, [table], patient).levels
            codes = table.read(site, Spellings({level: n for n, level in enumerate(levels)}).find)
            found += [
                (x, table.where(codes == n), {"where": {site: x}}) for n, x in enumerate(levels)
            ]
            if lost := sum(code is None for code in codes):
                made.notes.append(
                    f"{lost} rows are unused: their {site} is blank, or has under {RARE} rows."
                )
        elif len(tables) > 1:
            found.append((table.path.name.partition(".")[0], table, {}))
        else:
            _require_no_such_site(table, validator)
            found, validator = _split(table, validator or "validator"), validator or "validator"
            made.notes.append(
                "No column names a site, so the rows are cut in order into made-up parties. "
                "If one does, pass --site."
            )
    names = [name for name, _, _ in found]
    known = [(name,) if site else (name, x.path.name, str(x.path)) for name, x, _ in found]
    chosen = [n for n, each in enumerate(known) if loose(validator or "") in map(loose, each)]
    if len(found) < 2:
        raise InputError(f"{tables[0].path}: needs a validator and a site, with {RARE} rows each.")
    if not chosen:
        raise InputError(
            f"Name the validator with --validator: one of {listing(names, 40)}."
            + suggestion(validator or "", names)
        )
    parties: dict[str, dict[str, Any]] = {}
    for name, table, keys in [found.pop(chosen[0]), *found]:
        people = bound(len(distinct(table[patient])[0])) if patient else None
        sizes = {"records": bound(len(table)), "patients": people}
        path = Path(os.path.relpath(table.path, out.absolute().parent)).as_posix()
        parties[_folder_name(name, parties)] = sizes | {"path": path, **keys}
    return parties


def _require_no_such_site(table: Table, validator: str | None) -> None:
    for name, cells in zip(table.names, table.columns, strict=True) if validator else ():
        if len(spellings := distinct(cells)[0]) < len(table) / 2 and loose(validator or "") in map(
            loose, spellings
        ):
            raise InputError(
                f"{validator!r} is in column {name!r}. If that names the sites, pass it as --site."
            )


def _split(table: Table, validator: str) -> list[tuple[str, Table, dict[str, Any]]]:
    names = [validator, *(f"site{n + 1}" for n in range(_SPLIT_SITES))]
    parts = zip(names, np.array_split(table.numbers, len(names)), strict=True)
    return [
        (name, table.where(np.isin(table.numbers, rows)), {"rows": [int(rows[0]), int(rows[-1])]})
        for name, rows in parts
        if len(rows)
    ]


def _folder_name(name: str, taken: Mapping[str, object]) -> str:
    plain = re.sub(r"[^\w .,&'()+-]+", "_", name)[:50].lstrip(" .,&'()+-_").rstrip(" .") or "site"
    numbered = itertools.chain([plain], (f"{plain}-{n}" for n in itertools.count(2)))
    return next(x for x in numbered if x.casefold() not in map(str.casefold, taken))
