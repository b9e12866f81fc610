"""The main job on one machine: check everything, and only then start the parties."""

import itertools
import os
import warnings
from pathlib import Path

import numpy as np

from fedassay.errors import InputError, StudyWarning
from fedassay.federation.capacity import require_hardware, require_memory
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
    # Checked again, since `model_copy` lets a caller change a study without a check.
    study = parse_study(study.model_dump(warnings=False)).with_paths(Path.absolute)
    folders.require_free(overwrite=overwrite)
    require_memory(study)
    _check_parties(study)
    require_hardware(study)
    folders.create(study)
    progress("Starting the parties", 0, 1)
    run_engine(study, folders, seed, progress)


def _check_parties(study: Study) -> None:
    """Read every party's file as its node will, and warn of what weakens the guarantee."""
    held = [
        (
            title,
            (os.path.realpath(party.path or ""), party.prefix),
            load_records(study, party, title).row_numbers,
        )
        for title, party in study.parties.items()
    ]
    for (one, source, rows), (other, other_source, other_rows) in itertools.combinations(held, 2):
        if source == other_source and (shared := np.isin(rows, other_rows).sum()):
            _warn(
                f"{one} and {other} share {shared} rows of {source[0]}. Those patients pay both "
                "parties' epsilon, and the values will be biased."
            )
    for caution in study.cautions():
        _warn(caution)


def _warn(message: str) -> None:
    warnings.warn(message, StudyWarning, stacklevel=5)
