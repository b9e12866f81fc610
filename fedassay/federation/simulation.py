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
    """Read every party's file as its node will, and warn of what weakens the guarantee."""
    parties = {f"site {name}": site for name, site in study.sites.items()}
    parties[f"validator {study.validator.name}"] = study.validator
    held = [
        (
            title,
            os.path.realpath(party.path or ""),
            set(load_records(study, party, title).row_numbers),
        )
        for title, party in parties.items()
    ]
    for (one, file, rows), (other, other_file, other_rows) in itertools.combinations(held, 2):
        if file == other_file and (shared := rows & other_rows):
            _warn(
                f"{one} and {other} share {len(shared)} rows of {file}. Those patients pay both "
                "parties' epsilon, and the values will be biased."
            )
    for caution in study.cautions():
        _warn(caution)


def _warn(message: str) -> None:
    warnings.warn(message, StudyWarning, stacklevel=5)
