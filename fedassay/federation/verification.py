"""Checking a run's results and ledgers, with no private data and no trust in the coordinator."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from fedassay.arrays import Array
from fedassay.errors import AlteredError, InputError
from fedassay.federation import outcome, receipts
from fedassay.federation.folders import LEDGER, Folders
from fedassay.federation.receipts import Receipts
from fedassay.federation.results import read_table
from fedassay.federation.trajectory_files import TrajectoryFolder
from fedassay.files import read_json, read_study
from fedassay.nodes.releases import site_plan, validator_plan
from fedassay.nodes.signed_run import SignedRun, require_possible
from fedassay.secure.chain import GENESIS
from fedassay.secure.ledger import Allowance, Ledger, plan_cost
from fedassay.study import Study
from fedassay.valuation.models import fixed_digest
from fedassay.valuation.trajectory import site_weights

_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError)


def verify(path: Path, ledgers: Sequence[Path] = ()) -> Iterator[str]:
    """Yield each finding, or raise `AlteredError` at the first fault.

    `path` is a whole run, the coordinator's folder, or a ledger or its folder. Each of `ledgers`
    must hold a head that some party signed in that run.
    """
    folders = Folders(path)
    coordinator = folders.coordinator if folders.coordinator.is_dir() else path
    if (coordinator / "trajectory").is_dir() or (coordinator / receipts.NAME).is_file():
        try:
            yield from _verify_run(folders, coordinator, ledgers)
        except (*_MALFORMED, safetensors.SafetensorError, FileNotFoundError) as error:
            cause = error if isinstance(error, InputError) else repr(error)
            raise AlteredError(f"{coordinator}: a file is missing or damaged: {cause}") from None
    elif (lone := path if path.is_file() else path / LEDGER).is_file() and not ledgers:
        Ledger(lone).audit()
        yield (
            f"{lone}: the chain is whole and the charges fit their plans. To show that no entry "
            "was cut from its end, verify the coordinator's folder with --ledger."
        )
    else:
        raise InputError(f"{path}: holds no run's results{'' if ledgers else ' and no ledger'}.")


def _verify_run(folders: Folders, folder: Path, ledgers: Sequence[Path]) -> Iterator[str]:
    study = read_study(folder)
    kept = Receipts.load(folder, study)
    pinned = "its pinned certificates" if study.coordinator else "a simulation's own keys"
    yield f"Hash {study.digest()}, with {pinned}: study {study.name}."
    run = TrajectoryFolder(folder / "trajectory").load()
    _check_trajectory(study, kept, run)
    yield (
        f"{len(run.present)} of {study.training.rounds} checkpoints follow from "
        f"{run.present.sum()} signed updates."
    )
    if (folder / "summary.json").exists():
        _check_results(folder, study, kept, run)
        yield "The model, sites.csv and summary.json follow from signed releases."
    elif any(
        (folder / name).exists() for name in ("sites.csv", "model.safetensors", "report.html")
    ):
        raise AlteredError(f"{folder}: has results, but no summary.json to check them by.")
    else:
        yield "The run is not finished, so it has no results to check."
    heads = [kept.head(party) for party in range(len(study.parties))]
    homes = [*map(folders.site, study.sites), folders.validator]
    took_part = [*map(any, run.present.T), kept.has(len(study.sites), "validate")]
    for title, home, head, signed in zip(study.parties, homes, heads, took_part, strict=True):
        if signed and head == GENESIS:
            raise AlteredError(f"The receipts lack the ledger head that {title} signed.")
        if home.is_dir() and head != GENESIS:
            yield _check_ledger(home / LEDGER, study, {title: head})
    for path in ledgers:
        yield _check_ledger(path, study, dict(zip(study.parties, heads, strict=True)))


def _check_trajectory(study: Study, kept: Receipts, run: SignedRun) -> None:
    stored = run.trajectory
    replayed = stored.replay(stored.checkpoints[0], stored.updates, site_weights(study))
    if (wrong := np.flatnonzero((replayed.checkpoints != stored.checkpoints).any(axis=1))).size:
        raise AlteredError(f"Checkpoint {wrong[0]} does not follow from that round's updates.")
    run.check(study, kept.roster)
    multiplier, names = site_plan(study)["update"].cost.noise_multiplier, list(study.sites)
    for number, site in np.argwhere(run.present):
        update = stored.updates[number, site]
        require_possible(study, names[site], multiplier, stored.checkpoints[number], update)


def _check_model(folder: Path, kept: Receipts, checkpoint: Array) -> None:
    """Every update's signature covers the names and frozen values, so no factory need run."""
    manifest = read_json(folder / "trajectory" / "manifest.json")
    names, ties = list(manifest["parameters"]), manifest["tied"]
    state = safetensors.torch.load_file(path := folder / "model.safetensors")
    if not (
        fixed_digest(state, names, ties) == kept.roster.model
        and np.array_equal(np.concatenate([state[name] for name in names], axis=None), checkpoint)
        and all(state[name].equal(state[first]) for name, first in ties.items())
    ):
        raise AlteredError(f"{path}: is not the last checkpoint.")


def _check_epsilons(study: Study, kept: Receipts, run: SignedRun) -> None:
    """A party's signed figure could be one from before its releases."""
    step = site_plan(study)["update"].cost
    plans = [{"update": Allowance(step, int(rounds))} for rounds in run.present.sum(axis=0)]
    for party, plan in enumerate([*plans, validator_plan(study)]):
        if not study.cost(party)[0]:
            continue
        least = plan_cost(plan, study.cost(party)[1]).epsilon
        if (signed := kept.reply(party, "spent", {})) and 0 <= signed["epsilon"] < 0.999 * least:
            raise AlteredError(f"The epsilon of {kept.roster.titles[party]} leaves out releases.")


def _check_results(folder: Path, study: Study, kept: Receipts, run: SignedRun) -> None:
    _check_model(folder, kept, run.trajectory.checkpoints[-1])
    _check_epsilons(study, kept, run)
    # Only a simulation can have had a seed, and nobody signs whether it did.
    seed = None if study.coordinator else read_json(folder / "run.json")["seed"]
    with tempfile.TemporaryDirectory() as scratch:
        outcome.save(again := Path(scratch), study, run, kept, seed)
        readers: dict[str, Callable[[Path], Any]] = {
            "summary.json": lambda path: json.loads(path.read_bytes()),
            "sites.csv": lambda path: read_table(path).to_dict("list"),
        }
        for name, read in readers.items():
            if not _agrees(read(folder / name), read(again / name)):
                raise AlteredError(f"{folder / name}: does not follow from the signed releases.")


def _agrees(stored: Any, expected: Any) -> bool:
    """Equal but for rounding."""
    if isinstance(expected, dict):
        same_keys = stored.keys() == expected.keys()
        return same_keys and all(_agrees(stored[key], expected[key]) for key in stored)
    if isinstance(expected, list):
        return len(stored) == len(expected) and all(map(_agrees, stored, expected))
    if isinstance(expected, float):
        return math.isclose(stored, expected, rel_tol=1e-9, abs_tol=1e-15)
    return bool(stored == expected)


def _check_ledger(path: Path, study: Study, heads: dict[str, bytes]) -> str:
    if not path.is_file():
        raise AlteredError(f"{path}: the ledger is missing.")
    ledger = Ledger(path)
    ledger.audit()
    if (
        not {study.digest(), study.original.digest()}
        & {*ledger.approvals(), *ledger.reservations()}
        and ledger.head() != GENESIS
    ):
        raise AlteredError(f"{path}: the ledger knows nothing of this study.")
    for title, head in heads.items():
        if head != GENESIS and ledger.holds(head):
            return f"The ledger of {title} is whole up to its signed head, and within its plans."
    raise AlteredError(
        f"{path}: lacks the head that its party signed. It was rewritten or cut short, or is "
        "older than the run."
    )
