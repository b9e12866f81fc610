"""The validator: turns a trajectory into a noised direction and noised site values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fedassay.arrays import Array, Arrays, digest
from fedassay.data.encoding import as_target
from fedassay.errors import AlteredError, RefusedError
from fedassay.files import write_json
from fedassay.nodes.contributions import Contributions
from fedassay.nodes.exchange import direction_norms
from fedassay.nodes.node import Node
from fedassay.nodes.releases import validator_plan
from fedassay.nodes.signed_run import SignedRun
from fedassay.nodes.workers import Output, block_sizes, cut
from fedassay.secure.mechanisms import Noise, noised_count, noised_quantile
from fedassay.secure.randomness import stream
from fedassay.secure.seating import EMPTY, seat
from fedassay.valuation import metrics
from fedassay.valuation.models import outputs
from fedassay.valuation.trajectory import Trajectory

# A private quantile far in the tail is erratic, so each clip is a multiple of a lower one. At
# the quantile itself, clipping moved values by more than the noise that their error bars show.
CLIP_QUANTILE = 0.85
CLIP_MULTIPLE = 1.5


@dataclass(frozen=True)
class Validator:
    node: Node

    def join(self) -> None:
        self.node.join()

    def validate(self, request: Arrays) -> Arrays:
        """Make all of the validator's releases, and return the coordinator's part of them.

        The direction stays in the ledger, from where `exchange.serve_site` supplies it.
        """
        study = self.node.study
        run = SignedRun.from_request(study, request)
        try:
            run.check(study, self.node.roster)
        except AlteredError as error:
            raise RefusedError(str(error)) from None
        if study.reuses_direction:
            self.node.join()
        else:
            self.node.reserve(validator_plan)
        releases = _Releases(self.node, run.trajectory, run.present)
        direction, site_values = releases.direction(), releases.site_values()
        if not (self.node.folder / "metrics.json").exists():
            self._write_metrics(releases)
        lengths = [len(rounds) for rounds in study.stretches]
        return {
            "site_values": site_values["mean"],
            "sd": site_values["sd"],
            "count_error": site_values["count_error"],
            "direction_norm": np.array(math.sqrt(direction_norms(direction) ** 2 @ lengths)),
        }

    def _write_metrics(self, releases: "_Releases") -> None:
        """Exact figures for the validator's own folder."""
        node, records = self.node, self.node.records
        label, losses = node.study.label, []
        for point in releases.trajectory.checkpoints:
            last = outputs(node.model, point, records.inputs)
            losses.append(metrics.mean_loss(label, last, records.labels, records.shares))
        with np.errstate(all="ignore"):
            if label.range:
                scores = metrics.regression(
                    *(as_target(label, x) for x in (last[:, 0], records.labels))
                )
            else:
                scores = metrics.classification(last, records.labels, list(label.classes))
        write_json(
            node.folder / "metrics.json",
            {
                "loss_start": losses[0],
                "loss_end": losses[-1],
                **scores,
                "losses": losses,
                **node.facts(),
                "not_finite": int((~releases.norms["finite"]).sum()),
                "noised_count": float(releases.count["count"]),
                "count_error": float(releases.count["error"]),
                **releases.clips,
            },
        )


@dataclass(frozen=True)
class _Releases:
    """The five releases for one trajectory.

    Records are read only from inside a release, so a request that the gate refuses or answers
    from the ledger touches none.
    """

    node: Node
    trajectory: Trajectory
    present: Array

    def direction(self) -> Arrays:
        # Sites ask for the direction by the checkpoints, since they don't see the updates.
        request = digest(self.trajectory.checkpoints, self.present)
        return self._mean("direction", request, "direction_clip")

    def site_values(self) -> Arrays:
        return self._mean("site_values", self._request, "site_clip")

    def _mean(self, name: str, request: bytes, clip: str) -> Arrays:
        count, sensitivity = self.count, self.clips[clip]

        def compute(noise: Noise) -> Arrays:
            return {
                "mean": noise.add(self._sums[name], sensitivity=sensitivity) / count["count"],
                "sd": np.array(noise.sd(sensitivity) / count["count"]),
                "count_error": count["error"],
            }

        return self.node.directing.release(name, request, compute)

    @cached_property
    def count(self) -> Arrays:
        def compute(noise: Noise) -> Arrays:
            noised = noised_count(self.node.records.units, noise, most=self.node.party.units)
            return {"count": np.array(noised), "error": np.array(noise.sd(1) / noised)}

        return self.node.directing.release("count", self._request, compute)

    @cached_property
    def clips(self) -> dict[str, float]:
        count = float(self.count["count"])

        def compute(name: str, noise: Noise) -> Arrays:
            if not noise.cost.noise_multiplier:  # Without noise, a clip would only add bias.
                return {"clip": np.array(math.inf)}
            quantile = noised_quantile(
                self.norms[name],
                noise,
                quantile=CLIP_QUANTILE,
                count=count,
                shares=self.node.records.shares,
            )
            return {"clip": np.array(CLIP_MULTIPLE * quantile)}

        return {
            name: float(
                self.node.directing.release(name, self._request, partial(compute, name))["clip"]
            )
            for name in ("direction_clip", "site_clip")
        }

    @cached_property
    def norms(self) -> Arrays:
        """Exact, one entry per record, in the file's order."""
        blocks = zip(*self._over_records(self._contributions.norms), strict=True)
        order = self._seats.argsort()[np.count_nonzero(self._seats == EMPTY) :]
        columns = (np.concatenate(column)[order] for column in blocks)
        return dict(zip(("direction_clip", "site_clip", "finite"), columns, strict=True))

    @cached_property
    def _sums(self) -> Arrays:
        """Exact sums of the clipped vectors."""
        blocks = self._over_records(
            partial(
                self._contributions.sums,
                direction_clip=self.clips["direction_clip"],
                site_clip=self.clips["site_clip"],
            ),
            self.node.records.shares,
        )
        direction, site_values = next(blocks)
        for block_direction, block_values in blocks:
            direction, site_values = direction + block_direction, site_values + block_values
        return {"direction": direction, "site_values": site_values}

    @cached_property
    def _request(self) -> bytes:
        return digest(self.trajectory.checkpoints, self.trajectory.updates, self.present)

    @cached_property
    def _contributions(self) -> Contributions:
        return Contributions.of(self.node.scorer, self.trajectory)

    @cached_property
    def _seats(self) -> Array:
        node, everyone = self.node, np.arange(len(self.node.records.labels))
        return seat(everyone, node.party.records, stream(node.seed, node.title, "seats"))

    def _over_records(
        self, work: Callable[..., Output], shares: Array | None = None
    ) -> Iterator[Output]:
        node = self.node
        sizes = block_sizes(
            node.party.records,
            self._contributions.numbers_per_row // 2,
            fixed=self.trajectory.updates.size,
        )
        return node.workers(
            work, cut(node.records.inputs, node.records.labels, sizes, self._seats, shares)
        )
