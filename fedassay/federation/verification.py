"""Checking a run's results and ledgers, with no private data and no trust in the coordinator."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from fedassay.arrays import Array
from fedassay.errors import AlteredError, InputError
from fedassay.federation import outcome, receipts
from fedassay.federation.folders import LEDGER, Folders, coordinator_folder
from fedassay.federation.receipts import Receipts
from fedassay.federation.results import read_table
from fedassay.federation.settlement import PAYOUTS, RECEIPT, Settlement
from fedassay.federation.trajectory_files import TrajectoryFolder
from fedassay.files import read_json, read_study
from fedassay.nodes.releases import round_cost, site_plan, solo_cost, validator_plan
from fedassay.nodes.signed_run import SignedRun, require_possible
from fedassay.secure.chain import GENESIS
from fedassay.secure.ledger import Allowance, Ledger, Plan, plan_cost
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
    coordinator = coordinator_folder(path)
    if (coordinator / "trajectory").is_dir() or (coordinator / receipts.NAME).is_file():
        with _whole(coordinator):
            yield from _verify_run(folders, coordinator, ledgers)
    elif (lone := path if path.is_file() else path / LEDGER).is_file() and not ledgers:
        Ledger(lone).audit()
        yield (
            f"{lone}: the chain is whole and the charges fit their plans. To show that no entry "
            "was cut from its end, verify the coordinator's folder with --ledger."
        )
    else:
        raise InputError(f"{path}: holds no run's results{'' if ledgers else ' and no ledger'}.")


def verified(folder: Path) -> Settlement:
    """The finished run in a coordinator's folder, checked and ready to settle."""
    with _whole(folder):
        kept = Receipts.load(folder, study := read_study(folder))
        _check_trajectory(study, kept, run := TrajectoryFolder(folder / "trajectory").load())
        _check_results(folder, study, kept, run)
    return Settlement(folder, study, kept, run)


@contextmanager
def _whole(folder: Path) -> Iterator[None]:
    try:
        yield
    except (*_MALFORMED, safetensors.SafetensorError, FileNotFoundError) as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise AlteredError(f"{folder}: a file is missing or damaged: {cause}") from None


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
        if (folder / RECEIPT).exists() or (folder / PAYOUTS).exists():
            yield Settlement(folder, study, kept, run).check()
    elif any(
        (folder / name).exists()
        for name in ("sites.csv", "model.safetensors", "report.html", PAYOUTS)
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
    cost, names = round_cost(study), list(study.sites)
    for name, update in zip(names, run.solos.updates if run.solos else (), strict=False):
        require_possible(study, name, solo_cost(study), update * 0, update)
    for number, site in np.argwhere(run.present):
        update = stored.updates[number, site]
        require_possible(study, names[site], cost, stored.checkpoints[number], update)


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
    plans = []
    for site, rounds in enumerate(run.present.sum(axis=0).tolist()):
        made = {"update": rounds, "neighbours": int(kept.has(site, "count"))}
        made["solo"] = int(run.solos.present[site]) if run.solos else 0
        plans.append({name: Allowance(x.cost, made[name]) for name, x in site_plan(study).items()})
    everyone: list[Plan] = [*plans, validator_plan(study)]
    for party, plan in enumerate(everyone):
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
            "sites.csv": lambda path: read_table(path).set_index("site").to_dict("index"),
        }
        for name, read in readers.items():
            for place in _differences(read(folder / name), read(again / name), "its"):
                raise AlteredError(
                    f"{folder / name}: does not follow from the signed releases: see {place}."
                )


def _differences(stored: Any, expected: Any, place: str) -> Iterator[str]:
    """Where the two differ by more than rounding."""
    if isinstance(expected, dict) and stored.keys() == expected.keys():
        for key in expected:
            yield from _differences(stored[key], expected[key], f"{place} {key}".strip())
    elif isinstance(expected, list) and len(stored) == len(expected):
        for pair in zip(stored, expected, strict=True):
            yield from _differences(*pair, place)
    elif isinstance(expected, float):
        yield from [] if math.isclose(stored, expected, rel_tol=1e-9, abs_tol=1e-15) else [place]
    elif stored != expected:
        yield place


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
