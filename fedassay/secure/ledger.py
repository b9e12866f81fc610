"""A party's durable record of what it has reserved and released, in SQLite.

It holds public descriptions and released answers, never records. Only the gate writes to it.
"""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy

from fedassay.arrays import Arrays
from fedassay.errors import FedassayError, InputError, RefusedError
from fedassay.secure.accounting import Cost

FORMAT = 1
_SCHEMA = (
    """CREATE TABLE runs (
        run TEXT PRIMARY KEY, study TEXT NOT NULL, plan TEXT NOT NULL,
        epsilon REAL NOT NULL, delta REAL NOT NULL, seeded INTEGER NOT NULL,
        time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)""",
    """CREATE TABLE releases (
        run TEXT NOT NULL REFERENCES runs, name TEXT NOT NULL, number INTEGER NOT NULL,
        request BLOB NOT NULL, answer BLOB,
        time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
        PRIMARY KEY (run, name, number))""",
    f"PRAGMA user_version = {FORMAT}",
)


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float


@dataclass(frozen=True)
class Allowance:
    """Leave to make one kind of release `times` times, each at `cost`."""

    cost: Cost
    times: int = 1


Plan = Mapping[str, Allowance]


@dataclass(frozen=True)
class Reservation:
    """A run's whole cost. `study` is the study's digest."""

    study: str
    plan: Plan
    budget: Budget
    seeded: bool


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            (tables,) = database.execute("SELECT count(*) FROM sqlite_master").fetchone()
            if not version and not tables:
                for statement in _SCHEMA:
                    database.execute(statement)
            elif version != FORMAT:
                raise InputError(
                    f"{path}: has ledger format {version}, and this fedassay reads format {FORMAT}."
                )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """The write lock, held until the changes are on disk or undone."""
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise FedassayError(f"{self.path}: the ledger cannot be used ({error}).") from error

    def reserve(self, run: str, wanted: Reservation, lifetime: Budget) -> None:
        """Add a run's cost to that of all earlier runs, unless that would pass `lifetime`."""
        with self._transaction() as database:
            if held := _reservation(database, run):
                if held != wanted:
                    raise RefusedError("This run is already reserved on other terms.")
                return
            earlier = database.execute("SELECT epsilon, delta FROM runs").fetchall()
            epsilon = math.fsum([wanted.budget.epsilon, *(row[0] for row in earlier)])
            delta = math.fsum([wanted.budget.delta, *(row[1] for row in earlier)])
            if not (epsilon <= lifetime.epsilon and delta <= lifetime.delta):
                raise RefusedError(
                    f"The run would bring the total to epsilon {epsilon:.4g} and delta "
                    f"{delta:.3g}, past the budget of {lifetime.epsilon:.4g} and "
                    f"{lifetime.delta:.3g}."
                )
            plan = json.dumps({name: asdict(entry) for name, entry in wanted.plan.items()})
            database.execute(
                "INSERT INTO runs (run, study, plan, epsilon, delta, seeded) VALUES (?,?,?,?,?,?)",
                (
                    run,
                    wanted.study,
                    plan,
                    wanted.budget.epsilon,
                    wanted.budget.delta,
                    wanted.seeded,
                ),
            )

    def reservation(self, run: str) -> Reservation:
        with self._transaction() as database:
            held = _reservation(database, run)
        if held is None:
            raise RefusedError("No budget is reserved for this run.")
        return held

    def answer(self, run: str, name: str, number: int, request: bytes) -> Arrays | None:
        """The stored answer, if this release was made. Another request for it is refused."""
        with self._transaction() as database:
            return _answer(database, run, name, number, request)

    def charge(self, run: str, name: str, number: int, request: bytes) -> Arrays | None:
        """Charge a release and bind it to `request`, once. Returns its answer if it has one."""
        with self._transaction() as database:
            database.execute(
                "INSERT OR IGNORE INTO releases (run, name, number, request) VALUES (?,?,?,?)",
                (run, name, number, request),
            )
            return _answer(database, run, name, number, request)

    def store(self, run: str, name: str, number: int, request: bytes, answer: Arrays) -> Arrays:
        """Store a charged release's answer and return it, or another that was stored first."""
        content = safetensors.numpy.save(
            {key: array.copy(order="C") for key, array in answer.items()}
        )
        with self._transaction() as database:
            if (earlier := _answer(database, run, name, number, request)) is not None:
                return earlier
            database.execute(
                "UPDATE releases SET answer = ? WHERE run = ? AND name = ? AND number = ?",
                (content, run, name, number),
            )
        return safetensors.numpy.load(content)

    def charged(self, run: str) -> list[str]:
        """The name of each release charged in the run, in order."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT name FROM releases WHERE run = ? ORDER BY rowid", (run,)
            )
            return [name for (name,) in rows]


def _reservation(database: sqlite3.Connection, run: str) -> Reservation | None:
    query = "SELECT study, plan, epsilon, delta, seeded FROM runs WHERE run = ?"
    if (row := database.execute(query, (run,)).fetchone()) is None:
        return None
    study, text, epsilon, delta, seeded = row
    plan = {
        name: Allowance(Cost(**entry["cost"]), entry["times"])
        for name, entry in json.loads(text).items()
    }
    return Reservation(study, plan, Budget(epsilon, delta), bool(seeded))


def _answer(
    database: sqlite3.Connection, run: str, name: str, number: int, request: bytes
) -> Arrays | None:
    query = "SELECT request, answer FROM releases WHERE run = ? AND name = ? AND number = ?"
    if (row := database.execute(query, (run, name, number)).fetchone()) is None:
        return None
    if row[0] != request:
        raise RefusedError(f"Release {name!r} {number} was already made for a different request.")
    return None if row[1] is None else safetensors.numpy.load(row[1])
