"""Whole jobs, for Python callers and the command line alike."""

import os
from pathlib import Path

from fedassay.federation.folders import KEY, Folders
from fedassay.federation.progress import Progress, quiet
from fedassay.federation.results import Result
from fedassay.federation.simulation import prepared, run_simulation
from fedassay.study import Study


def simulate(
    study: Study,
    out: str | os.PathLike[str],
    *,
    seed: int | None = None,
    overwrite: bool = False,
    progress: Progress = quiet,
) -> Result:
    """Run every party of a study on this machine, and write each one's results under `out`.

    Args:
        study: From `load_study`.
        out: A new or empty folder, or that of an unfinished run of this study, to continue it.
        seed: Makes the run repeatable, and therefore not private.
        overwrite: Replace an earlier run in `out`, ledgers included.
        progress: Called with a stage's name, the steps done and the steps in all.

    Raises:
        InputError: The study, a data file or `out` is wrong. Nothing was spent or written.
        RefusedError: A party's budget forbade a release.
        FedassayError: The run failed.
    """
    folders = Folders(Path(out))
    with prepared(study, folders, seed, overwrite=overwrite, kind="simulation") as (study, resumed):
        progress("Continuing the unfinished run" if resumed else "Starting the parties", 0, 1)
        run_simulation(study, folders, seed, progress)
        progress("Writing reports", 0, 1)
        from fedassay.report.pages import write_reports  # Matplotlib would delay the input checks.

        write_reports(folders)
        for home in folders.parties(study):
            (home / KEY).unlink()
    progress("Writing reports", 1, 1)
    return Result(folders.root.absolute())
