"""The validator: turns a trajectory into a noised direction and noised site values."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedassay.arrays import Array, Arrays, digest, require_layout
from fedassay.files import write_json
from fedassay.nodes.contributions import Contributions
from fedassay.nodes.node import Node
from fedassay.nodes.releases import validator_plan
from fedassay.nodes.workers import block_sizes, cut
from fedassay.secure.mechanisms import Noise, noised_count, noised_quantile
from fedassay.valuation.methods import direction_points
from fedassay.valuation.metrics import measure
from fedassay.valuation.models import log_probabilities
from fedassay.valuation.trajectory import Trajectory, site_weights

CLIP_QUANTILE = 0.85
# Each clip is a multiple of that quantile, since a private quantile far in the tail is erratic.
# Site values should add up to the loss drop, so they give up some noise for less bias.
CLIP_MULTIPLES = {"direction_clip": 1.0, "site_clip": 1.5}


@dataclass(frozen=True)
class Validator:
    node: Node

    def join(self) -> Arrays:
        study, plan = self.node.study, validator_plan(self.node.study)
        self.node.join(plan, study.validation.delta)
        return {
            "party": np.array(len(study.sites)),
            "noise_multiplier": np.array(plan["direction"].cost.noise_multiplier),
        }

    def validate(self, request: Arrays) -> Arrays:
        """Make all of the validator's releases, and return the coordinator's part of them.

        The direction stays in the ledger, from where `exchange.serve_site` supplies it.
        """
        study, size = self.node.study, self.node.parameters
        layout = {
            "start": (np.float32, (size,)),
            "updates": (np.float32, (study.training.rounds, len(study.sites), size)),
        }
        require_layout(request, layout, "The coordinator")
        trajectory = Trajectory.replay(request["start"], request["updates"], site_weights(study))
        direction, site_values, zeroed = self._release(trajectory)
        self._write_metrics(trajectory, zeroed)
        # Noise adds sd^2 per entry to a squared length. What is left of it after taking that
        # away is itself uncertain, so the estimate never goes below its own deviation.
        entries, variance = direction["mean"].size, direction["sd"] ** 2
        squared = max(
            (direction["mean"] ** 2).sum() - entries * variance, math.sqrt(2 * entries) * variance
        )
        return {
            "site_values": site_values["mean"],
            "sd": site_values["sd"],
            "count_error": site_values["count_error"],
            "direction_norm": np.array(math.sqrt(squared)),
        }

    def _release(self, trajectory: Trajectory) -> tuple[Arrays, Arrays, int]:
        node, gate, records = self.node, self.node.gate, self.node.records
        points = direction_points(node.study, trajectory.checkpoints)
        contributions = Contributions(node.model, points, trajectory.applied_updates())
        sizes = block_sizes(len(records.labels), contributions.numbers_per_row)
        blocks = partial(cut, records.inputs, records.labels, sizes)
        direction_norms, site_norms, finite = map(
            np.concatenate, zip(*node.workers(contributions.norms, blocks()), strict=True)
        )

        def count(noise: Noise) -> Arrays:
            noised = noised_count(len(records.labels), noise, most=node.party.records)
            return {"count": np.array(noised), "error": np.array(noise.sd(1) / noised)}

        def clip(name: str, norms: Array, noise: Noise) -> Arrays:
            if not noise.cost.noise_multiplier:  # Without noise, a clip would only add bias.
                return {"clip": np.array(math.inf)}
            quantile = noised_quantile(
                norms, noise, quantile=CLIP_QUANTILE, count=float(counted["count"])
            )
            return {"clip": np.array(CLIP_MULTIPLES[name] * quantile)}

        def mean(total: Array, sensitivity: float, noise: Noise) -> Arrays:
            return {
                "mean": noise.add(total, sensitivity=sensitivity) / counted["count"],
                "sd": np.array(noise.sd(sensitivity) / counted["count"]),
                "count_error": counted["error"],
            }

        # The count is asked for by everything that the rest depend on, so a different trajectory
        # is refused before any of them is computed.
        whole = digest(trajectory.checkpoints, trajectory.updates)
        counted = gate.release("count", whole, count)
        direction_clip, site_clip = (
            float(gate.release(name, whole, partial(clip, name, norms))["clip"])
            for name, norms in (("direction_clip", direction_norms), ("site_clip", site_norms))
        )
        direction, site_values = (
            np.zeros(points.shape),
            np.zeros((len(points) + 1, len(node.study.sites))),
        )
        work = partial(contributions.sums, direction_clip=direction_clip, site_clip=site_clip)
        for block_direction, block_values in node.workers(work, blocks()):
            direction += block_direction
            site_values += block_values
        return (
            gate.release(
                "direction",
                digest(trajectory.checkpoints),
                partial(mean, direction, direction_clip),
            ),
            gate.release("site_values", whole, partial(mean, site_values, site_clip)),
            int((~finite).sum()),
        )

    def _write_metrics(self, trajectory: Trajectory, zeroed: int) -> None:
        """Exact figures for the validator's own folder."""
        node, records = self.node, self.node.records
        predictions = (
            log_probabilities(node.model, point, records.inputs) for point in trajectory.checkpoints
        )
        whole = digest(trajectory.checkpoints, trajectory.updates)
        write_json(
            node.folder / "metrics.json",
            {
                **measure(predictions, records.labels),
                **node.facts(),
                "not_finite": zeroed,
                "noised_count": float(node.gate.repeat("count", whole)["count"]),
                **{name: float(node.gate.repeat(name, whole)["clip"]) for name in CLIP_MULTIPLES},
            },
        )
