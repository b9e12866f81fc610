"""What a site and the validator have in common: records, a folder, and a gate."""

import datetime
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from fedassay.files import write_study
from fedassay.nodes.records import Records, load_records
from fedassay.nodes.workers import Workers
from fedassay.sections import Party
from fedassay.secure.gate import Gate
from fedassay.secure.ledger import Budget, Ledger, Plan
from fedassay.sizing import parameter_count
from fedassay.study import Study
from fedassay.valuation.methods import Scorer
from fedassay.valuation.models import build_model


@dataclass(frozen=True)
class Node:
    """One party's part in one run. `title` is `site NAME` or `validator NAME`."""

    study: Study
    party: Party
    title: str
    folder: Path
    run: str
    lifetime: Budget
    workers: Workers
    seed: int | None = None

    @cached_property
    def records(self) -> Records:
        return load_records(self.study, self.party, self.title)

    @cached_property
    def model(self) -> nn.Module:
        return build_model(self.study)

    @property
    def parameters(self) -> int:
        return parameter_count(self.study)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.study, self.party.device or self.study.device)

    @cached_property
    def gate(self) -> Gate:
        return Gate(Ledger(self.folder / "ledger.sqlite"), self.run, self.title, self.seed)

    def join(self, plan: Plan, delta: float) -> None:
        """Check the data and then reserve the run. From here on, no record can stop it."""
        _ = self.records
        write_study(self.folder, self.study)
        self.gate.reserve(self.study.digest(), plan, delta=delta, lifetime=self.lifetime)

    def note(self, text: str) -> None:
        """Add to the party's own log, which may name patients and is never sent.

        A log that cannot be written stops nothing, or stopping would show that there was a note.
        """
        now = datetime.datetime.now(datetime.UTC)
        with suppress(OSError), (self.folder / "node.log").open("ab") as log:
            log.write(f"{now:%Y-%m-%d %H:%M:%S} {text}\n".encode(errors="replace"))

    def facts(self) -> dict[str, object]:
        """What every party's own report states."""
        spent = self.gate.spent()
        reasons = self.study.not_private_because(self.seed)
        return {
            "private": not reasons,
            "not_private_because": reasons,
            "epsilon": spent.epsilon,
            "delta": spent.delta,
            **self.records.quality(),
        }
