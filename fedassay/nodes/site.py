"""A site: trains on its records under DP-SGD, then learns what each was worth."""

from dataclasses import dataclass

import numpy as np

from fedassay.arrays import Array, Arrays, digest, require_layout
from fedassay.errors import RefusedError
from fedassay.files import read_json, write_json
from fedassay.nodes.exchange import greet, request_values
from fedassay.nodes.node import Node
from fedassay.nodes.releases import site_plan
from fedassay.nodes.site_files import SiteFiles
from fedassay.secure.channel import Endpoint
from fedassay.secure.mechanisms import Noise


@dataclass(frozen=True)
class Site:
    node: Node
    validator: Endpoint

    @property
    def name(self) -> str:
        return list(self.node.study.sites)[self.node.number]

    def join(self) -> None:
        self.node.join()
        if self.node.study.coordinator:  # A wrong address must show before anyone has paid.
            greet(self.node, self.name, self.validator)

    def train(self, request: Arrays) -> Arrays:
        from fedassay.nodes.dpsgd import train_round  # Only a process that trains loads Opacus.

        node = self.node
        layout = {"round": (np.int64, ()), "checkpoint": (np.float32, (node.parameters,))}
        require_layout(request, layout, "The coordinator")
        number, checkpoint = int(request["round"]), request["checkpoint"]
        if node.study.earlier:
            raise RefusedError("This study values an earlier run, and allows no training.")
        node.reserve(site_plan)

        def compute(noise: Noise) -> Arrays:
            done = train_round(
                node.scorer,
                checkpoint,
                node.records.inputs,
                node.records.labels,
                declared=node.party.units,
                patients=node.records.patients,
                rows=node.party.records,
                noise=noise,
            )
            if done.zeroed:
                node.note(
                    f"Round {number + 1}: {done.zeroed} non-finite gradients counted as zero."
                )
            # The charge covers every step, so it covers the centre too, though that is not sent.
            return {"update": done.update, "centre": done.centre}

        answer = node.gate.release("update", digest(checkpoint), compute, number=number)
        return {"update": answer["update"]}

    def score(self, request: Arrays) -> Arrays:
        """Value every record and write the results to the site's folder. Nothing is returned."""
        node = self.node
        rounds, sites = node.study.training.rounds, len(node.study.sites)
        layout = {
            "checkpoints": (np.float32, (rounds + 1, node.parameters)),
            "present": (np.bool_, (rounds, sites)),
        }
        require_layout(request, layout, "The coordinator")
        node.join()
        checkpoints, present = request["checkpoints"], request["present"][:, node.number]
        centres = np.stack([self._centre(n, checkpoints[n], present[n]) for n in range(rounds)])
        trajectory = digest(checkpoints, request["present"])
        summary = node.folder / "summary.json"
        if summary.exists() and read_json(summary)["trajectory"] == trajectory.hex():
            return {}
        valued = request_values(node, self.name, self.validator, centres, present, trajectory)
        SiteFiles(node, valued).write(checkpoints[-1])
        write_json(
            summary,
            {
                "site": self.name,
                "trajectory": trajectory.hex(),
                "count_error": valued.count_error,
                "absent": (np.flatnonzero(~present) + 1).tolist(),
                **node.facts(),
            },
        )
        return {}

    def _centre(self, number: int, checkpoint: Array, present: bool) -> Array:
        """The ledger refuses any checkpoint but the one that the site was given in that round."""
        gate, request = self.node.trained, digest(checkpoint)
        if present:
            return gate.repeat("update", request, number=number)["centre"]
        gate.ledger.answer(gate.run, "update", number, request)
        return checkpoint
