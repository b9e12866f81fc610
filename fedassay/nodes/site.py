"""A site: trains on its records under DP-SGD, then learns what each was worth."""

from dataclasses import dataclass

import numpy as np

from fedassay.arrays import Array, Arrays, digest, require_layout
from fedassay.files import read_json, write_csv, write_json
from fedassay.nodes.exchange import Valued, greet, request_values
from fedassay.nodes.node import Node
from fedassay.nodes.releases import site_plan
from fedassay.secure.channel import Endpoint
from fedassay.secure.mechanisms import Noise
from fedassay.valuation.models import log_probabilities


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
        node.reserve(site_plan)

        def compute(noise: Noise) -> Arrays:
            done = train_round(
                node.scorer,
                checkpoint,
                node.records.inputs,
                node.records.labels,
                declared=node.party.records,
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
        self._write_values(valued)
        self._write_labels(checkpoints[-1])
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
        gate, request = self.node.gate, digest(checkpoint)
        if present:
            return gate.repeat("update", request, number=number)["centre"]
        gate.ledger.answer(gate.run, "update", number, request)
        return checkpoint

    def _write_values(self, valued: Valued) -> None:
        records = self.node.records
        notes = self._by_row(np.where(valued.finite, "", "gradient not finite"), "no label")
        columns = {
            name: self._by_row(np.where(valued.finite, column, np.nan))
            for name, column in valued.columns.items()
        }
        fixed = {name: columns.pop(name) for name in ("value", "value_sd", "suspicion")}
        write_csv(
            self.node.folder / "values.csv", {"id": records.ids, **fixed, "note": notes, **columns}
        )

    def _write_labels(self, checkpoint: Array) -> None:
        """Each record's label beside the final model's view of it, for reviewing suspects."""
        node, records = self.node, self.node.records
        classes = np.array(list(node.study.label.classes), dtype=object)
        chances = np.exp(log_probabilities(node.model, checkpoint, records.inputs))
        columns = {
            "label": classes[records.labels],
            "predicted": classes[chances.argmax(axis=1)],
            "label_probability": chances[np.arange(len(chances)), records.labels],
        }
        by_row = {name: self._by_row(column) for name, column in columns.items()}
        write_csv(node.folder / "labels.csv", {"id": records.ids, **by_row})

    def _by_row(self, per_labelled: Array, unlabelled: str = "") -> Array:
        column = np.full(len(self.node.records.ids), unlabelled, dtype=object)
        column[self.node.records.labelled] = per_labelled
        return column
