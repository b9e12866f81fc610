"""What a data steward sees: a study before approving it, and the ledger."""

import getpass
import sys
from collections.abc import Mapping
from pathlib import Path

from fedassay.cli.tables import show_table
from fedassay.data.records import load_records
from fedassay.deployment import disclosure, network
from fedassay.deployment.policy import admit, load_config, open_ledger
from fedassay.errors import InputError, RefusedError
from fedassay.federation.folders import LEDGER
from fedassay.files import make_folder
from fedassay.report.readings import spent
from fedassay.secure.ledger import Budget, Ledger, total
from fedassay.study import load_study
from fedassay.text import printable

_SHORT_HASH = 12


def approve(path: Path, config: Path, given: str | None) -> None:
    admission = admit(study := load_study(path), load_config(config))
    network.require_current(study, study.certificates)
    rows = len(load_records(study, admission.party, admission.title).ids)
    _show(disclosure.terms(admission) | {"Checked": f"{rows:,} rows fit the study"})
    print("\nEverything that will leave this node:")
    messages = disclosure.outgoing(admission)
    show_table(
        ["What", "To", "Privacy cost"], [[x.what, x.to, x.cost] for x in messages], lines=True
    )
    print("Confirm these fingerprints with each party, by a route that avoids the coordinator:")
    _show(disclosure.fingerprints(admission))
    for caution in study.cautions():
        print(f"Warning: {caution}", file=sys.stderr)
    if given is None and not sys.stdin.isatty():
        raise RefusedError("Nothing is approved. To approve without a terminal, pass --hash.")
    if given is None:
        try:
            given = input(f"\nTo approve, type the first {_SHORT_HASH} characters of the hash: ")
        except EOFError:
            given = ""
    elif len(given.strip()) != len(study.digest()):
        raise InputError("--hash takes the whole hash, of 64 characters.")
    if len(given := given.strip().lower()) < _SHORT_HASH or not study.digest().startswith(given):
        raise RefusedError("That is not this study's hash, so nothing is approved.")
    admission.ledger.approve(study.digest(), study.name, _user())
    print(f"\nApproved study {printable(study.name)} for one run.")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def _show(facts: Mapping[str, str]) -> None:
    """A study's text is its author's, and must not be able to redraw the steward's terminal."""
    width = max(map(len, facts))
    for heading, text in facts.items():
        print(f"{printable(heading):<{width}}  {printable(text, most=None)}")


def show_budget(path: Path, *, create: bool) -> None:
    if path.suffix.lower() == ".toml":
        config = load_config(path)
        if create:
            if config.ledger.exists():
                raise InputError(f"{config.ledger}: already exists, and a ledger is never reset.")
            make_folder(config.ledger.parent, mode=0o700)
            Ledger(config.ledger, create=True)
        _show_ledger(open_ledger(config), Budget(config.policy.epsilon, config.policy.delta))
        return
    if create:
        raise InputError("--create takes a node's configuration, a .toml file.")
    places = (LEDGER, f"sites/*/{LEDGER}", f"validator/{LEDGER}")
    found = [path] if path.is_file() else [x for at in places for x in sorted(path.glob(at))]
    if not found:
        raise InputError(f"{path}: is not a ledger, a configuration, or a folder with ledgers.")
    for each in found:
        _show_ledger(Ledger(each), None)


def _show_ledger(ledger: Ledger, lifetime: Budget | None) -> None:
    approvals, held, rows = ledger.approvals(), ledger.reservations(), []
    begun = {each.study for each in held.values()}
    for run in [*held, *(study for study in approvals if study not in begun)]:
        entry = approvals.get(study := held[run].study if run in held else run)
        row = [printable(entry.content["name"]) if entry else "", study[:_SHORT_HASH]]
        row.append(f"{entry.time[:10]} by {printable(entry.content['by'])}" if entry else "")
        if run not in held:
            rows.append([*row, "none yet", "", "", ""])
            continue
        reserved, planned = held[run].budget, sum(x.times for x in held[run].plan.values())
        made = (
            f"{len(ledger.charged(run))} of {planned}" + ", seeded: not private" * held[run].seeded
        )
        rows.append(
            [
                *row,
                made,
                spent(reserved.epsilon),
                spent(ledger.spent(run).epsilon),
                f"{reserved.delta:g}",
            ]
        )
    print(f"Ledger {ledger.path}, with head {ledger.head().hex()}")
    headings = [
        "Study",
        "Hash",
        "Approved",
        "Releases",
        "Epsilon reserved",
        "Epsilon spent",
        "Delta",
    ]
    show_table(headings, rows, numeric=range(4, 7))
    used = total([each.budget for each in held.values()])
    print(f"Reserved in all: epsilon {spent(used.epsilon)}, delta {used.delta:.3g}.")
    if lifetime:
        epsilon, delta = (
            max(0, lifetime.epsilon - used.epsilon),
            max(0, lifetime.delta - used.delta),
        )
        print(
            f"Left: epsilon {epsilon:.4g} of {lifetime.epsilon:g}, delta {delta:.3g} of "
            f"{lifetime.delta:g}."
        )
