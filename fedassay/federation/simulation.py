"""The main job on one machine: check everything, and only then start the parties."""

import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from fedassay.arrays import Array
from fedassay.data.public_table import load_public_table
from fedassay.data.records import load_records, require_same_records
from fedassay.data.tables import return_memory
from fedassay.errors import FedassayError, InputError, StudyWarning
from fedassay.federation.capacity import require_fit_model, require_hardware, require_memory
from fedassay.federation.folders import Folders
from fedassay.federation.progress import Progress
from fedassay.federation.supervisor import supervise
from fedassay.files import locked, make_folder
from fedassay.study import Study, require_training


@contextmanager
def prepared(
    study: Study, folders: Folders, seed: int | None, *, overwrite: bool, kind: str
) -> Iterator[tuple[Study, bool]]:
    """Check all input, and hold the output folder.

    Yields the study to run, and whether the folder has an unfinished run of it to continue.
    """
    if not isinstance(study, Study):
        raise InputError("simulate takes a Study: call simulate(load_study(path), out=...).")
    if seed is not None and type(seed) is not int:
        raise InputError(f"The seed must be a whole number, but is {seed!r}.")
    if study.earlier and kind != "revaluation":
        raise InputError("The study values an earlier run. On one machine, use `fedassay revalue`.")
    require_training(study)
    # `without_network` checks it again, since `model_copy` can change a study without a check.
    study = (study if study.earlier else study.without_network()).with_paths(Path.absolute)
    if not (resumed := not overwrite and folders.unfinished(study, seed, kind=kind)):
        folders.require_free(overwrite=overwrite)
    require_fit_model(study)
    require_memory(study, processes=len(study.parties) + 3 if kind == "rehearsal" else 4)
    check_parties(study, folders if resumed else None)
    return_memory()
    require_hardware(study.parties.values(), study.device)
    make_folder(folders.root)
    with locked(folders.root):
        if not resumed:
            folders.require_free(overwrite=overwrite)
            folders.create(study, seed, kind=kind)
        yield study, resumed


def run_simulation(study: Study, folders: Folders, seed: int | None, progress: Progress) -> None:
    job = {"study": study.model_dump(), "out": folders.root.absolute(), "seed": seed}
    kept = folders.root / "engine.log"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            supervise("fedassay.federation.simulator", job, progress=progress, log=log)
        except FedassayError as error:
            if error.exit_status != 1:
                raise
            log.seek(0)
            with suppress(OSError):
                kept.write_text(log.read())
            raise FedassayError(
                f"{error} The simulation's own log is {kept}. The same command continues the run."
            ) from None


def check_parties(study: Study, earlier: Folders | None) -> None:
    """Read every party's file as its node will, and warn of what weakens the guarantee."""
    held = {}
    for number, (title, party) in enumerate(study.parties.items()):
        records = load_records(study, party, title)
        if earlier:
            require_same_records(earlier.parties(study)[number], records, party)
        held[title] = records.outline()
    if study.public_table:
        load_public_table(study)
    for caution in overlaps(study, held) + study.cautions():
        _warn(caution)


def overlaps(study: Study, held: Mapping[str, tuple[Array, set[str]]]) -> list[str]:
    """Parties that take the same rows or patients from one file. `held` has `Records.outline`."""
    found = []
    for one, other in itertools.combinations(held, 2):
        parties = study.parties[one], study.parties[other]
        if len({(os.path.realpath(x.path or ""), x.prefix, x.sheet) for x in parties}) > 1:
            continue
        rows, patients = np.isin(held[one][0], held[other][0]).sum(), held[one][1] & held[other][1]
        if rows or patients:
            shared = f"{rows} rows" if rows else f"{len(patients)} patients"
            found.append(
                f"{one} and {other} share {shared} of {parties[0].path}. Those patients pay both "
                "parties' epsilon, and the values will be biased."
            )
    return found


def _warn(message: str) -> None:
    warnings.warn(message, StudyWarning, stacklevel=6)
