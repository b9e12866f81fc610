"""A site: trains on its records under DP-SGD, then learns what each was worth."""

from dataclasses import dataclass

import numpy as np

from fedassay.arrays import Array, Arrays, digest, require_layout
from fedassay.files import write_csv, write_json
from fedassay.nodes.exchange import Links, Valued, request_values
from fedassay.nodes.node import Node
from fedassay.nodes.releases import site_plan
from fedassay.secure.channel import Endpoint
from fedassay.secure.mechanisms import Noise
from fedassay.valuation.methods import by_stretch
from fedassay.valuation.models import log_probabilities


@dataclass(frozen=True)
class Site:
    node: Node
    name: str
    links: Links
    validator: Endpoint

    def join(self) -> Arrays:
        study, plan = self.node.study, site_plan(self.node.study)
        self.node.join(plan, study.training.delta)
        return {
            "party": np.array(list(study.sites).index(self.name)),
            "noise_multiplier": np.array(plan["update"].cost.noise_multiplier),
        }

    def train(self, request: Arrays) -> Arrays:
        from fedassay.nodes.dpsgd import train_round  # Only a process that trains loads Opacus.

        node = self.node
        layout = {"round": (np.int64, ()), "checkpoint": (np.float32, (node.parameters,))}
        require_layout(request, layout, "The coordinator")
        number, checkpoint = int(request["round"]), request["checkpoint"]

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
        shape = (node.study.training.rounds + 1, node.parameters)
        require_layout(request, {"checkpoints": (np.float32, shape)}, "The coordinator")
        checkpoints = request["checkpoints"]
        # The ledger refuses any checkpoint but the one that the site was given in that round.
        centres = [
            node.gate.repeat("update", digest(checkpoint), number=number)["centre"]
            for number, checkpoint in enumerate(checkpoints[:-1])
        ]
        scored = by_stretch(node.study, np.stack(centres))
        valued = request_values(
            node, self.name, self.links, self.validator, scored, digest(checkpoints)
        )
        self._write_values(valued)
        self._write_labels(checkpoints[-1])
        write_json(
            node.folder / "summary.json",
            {"site": self.name, "count_error": valued.count_error, **node.facts()},
        )
        return {}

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
