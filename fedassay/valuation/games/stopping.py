"""Taking a plan's samples in order until a rule says to stop.

Every rule but the clock's looks at the samples alone, so it stops at the same one however many
processes supplied them.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedassay.valuation.games.core import Plan, Values

_FEWEST_TO_TRUST = 20  # A standard error from fewer samples is too often small by luck.
_GROWTH = (
    1.2  # Estimates can be dear, so the target is checked when the samples have grown by this.
)


@dataclass
class Tally:
    plan: Plan
    samples: int | None = None
    seconds: float | None = None
    target_sd: float | None = None
    """For the largest of the players' standard errors."""
    taken: list[Any] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    stopped_by: str | None = None
    _next_check: int = _FEWEST_TO_TRUST
    _needed: float = math.inf

    @property
    def limit(self) -> int | None:
        return self.plan.count or self.samples

    def add(self, sample: Any) -> None:
        self.taken.append(sample)
        if len(self.taken) == self.plan.count:
            self.stopped_by = "exact"
        elif len(self.taken) >= self.plan.fewest:
            self.stopped_by = self._rule_met()

    def values(self) -> Values:
        return self.plan.estimate(np.array(self.taken))

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def expected(self) -> int:
        """A forecast of the number of samples in the end."""
        done = len(self.taken)
        if self.stopped_by:
            return done
        by_clock = done * self.seconds / self.elapsed() if self.seconds and done else math.inf
        forecast = min(self.limit or math.inf, by_clock, self._needed)
        return max(done + 1, int(forecast) if math.isfinite(forecast) else self._next_check)

    def _rule_met(self) -> str | None:
        done = len(self.taken)
        if self.target_sd is not None and done >= self._next_check:
            self._next_check = math.ceil(done * _GROWTH)
            if (worst := float(self.values().sd.max())) <= self.target_sd:
                return "target_sd"
            self._needed = done * (worst / self.target_sd) ** 2
        if done == self.samples:
            return "samples"
        # One sample has no standard error, so the clock waits for two.
        if self.seconds is not None and done > 1 and self.elapsed() >= self.seconds:
            return "seconds"
        return None
