"""The main job on one machine: check everything, and only then start the parties."""

import itertools
import os
import warnings

from fedassay.errors import InputError, StudyWarning
from fedassay.federation.folders import Folders
from fedassay.federation.progress import Progress
from fedassay.federation.supervisor import run_engine
from fedassay.nodes.records import load_records
from fedassay.study import Study, parse_study


def run_simulation(
    study: Study, folders: Folders, *, seed: int | None, overwrite: bool, progress: Progress
) -> None:
    if not isinstance(study, Study):
        raise InputError("simulate takes a Study: call simulate(load_study(path), out=...).")
    if seed is not None and type(seed) is not int:
        raise InputError(f"The seed must be a whole number, but is {seed!r}.")
    study = _with_absolute_paths(study)
    folders.require_free(overwrite=overwrite)
    _check_parties(study)
    folders.create(study)
    progress("Starting the parties", 0, 1)
    run_engine(study, folders, seed, progress)


def _with_absolute_paths(study: Study) -> Study:
    """The study checked again, since `model_copy` lets a caller change it without a check."""
    given = study.model_dump(warnings=False)
    for party in (given["validator"], *given["sites"].values()):
        party["path"] = party["path"] and os.path.abspath(party["path"])
    return parse_study(given)


def _check_parties(study: Study) -> None:
    parties = {f"site {name}": (site, study.training) for name, site in study.sites.items()}
    parties[f"validator {study.validator.name}"] = (study.validator, study.validation)
    rows: dict[tuple[str, str], set[int]] = {}
    for title, (party, _) in parties.items():
        records = load_records(study, party, title)
        rows[title, os.path.realpath(party.path or "")] = set(records.row_numbers)
    for (one, one_file), (other, other_file) in itertools.combinations(rows, 2):
        if one_file == other_file and (shared := rows[one, one_file] & rows[other, other_file]):
            _warn(
                f"{one} and {other} share {len(shared)} rows of {one_file}. Those patients pay both parties' epsilon, and values will be biased."
            )
    for title, (party, budget) in parties.items():
        if budget.delta * party.records >= 1 and getattr(budget, "protection", None) != "public":
            _warn(
                f"delta {budget.delta:g} is not small beside 1 / {party.records}, the declared records of {title}. Lower it."
            )


def _warn(message: str) -> None:
    warnings.warn(message, StudyWarning, stacklevel=5)
