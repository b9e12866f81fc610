"""The Flower ServerApp: the coordinator, which holds no data and sees only releases."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedassay.arrays import Arrays, require_layout
from fedassay.errors import FedassayError, ProtocolError, RefusedError
from fedassay.federation import outcome, trajectory_files
from fedassay.federation.messages import MESSAGE_TYPES, REFUSED, pack, unpack
from fedassay.federation.progress import Progress
from fedassay.nodes.releases import reply_layout
from fedassay.secure.randomness import stream
from fedassay.sizing import parameter_count
from fedassay.study import Study
from fedassay.valuation.models import build_model, first_checkpoint
from fedassay.valuation.trajectory import Trajectory, advance, site_weights

_POLL_SECONDS = 0.02
_REGISTRATION_SECONDS = 300


class Courier(Protocol):
    """The part of Flower's `Grid` that the coordinator uses."""

    def get_node_ids(self) -> Iterable[int]: ...
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]: ...


@dataclass(frozen=True)
class _Parties:
    """The coordinator's line to the nodes. Every reply is checked against the agreed layout."""

    grid: Courier
    study: Study
    parameters: int

    def ask(
        self, action: str, request: Arrays, titles: Mapping[int, str]
    ) -> Iterator[tuple[int, Arrays]]:
        """Send one request to each node in `titles`, and yield the replies as they come."""
        study = self.study.digest()
        layout = reply_layout(action, self.study, self.parameters)
        messages = [Message(pack(request, study), node, MESSAGE_TYPES[action]) for node in titles]
        waiting = dict(zip(self.grid.push_messages(messages), titles, strict=True))
        while waiting:
            for reply in self.grid.pull_messages(list(waiting)):
                node = waiting.pop(reply.metadata.reply_to_message_id)
                title = titles[node]
                if reply.has_error() and reply.error.code == REFUSED:
                    raise RefusedError(f"{title} refused to {action}. {reply.error.reason}")
                if reply.has_error():
                    raise FedassayError(f"{title} failed to {action}. {reply.error.reason}")
                yield node, require_layout(unpack(reply, study, title), layout, title)
            if waiting:
                time.sleep(_POLL_SECONDS)

    def join(self) -> dict[int, Arrays]:
        """Each node's reply: the sites' in the study's order, and then the validator's."""
        count = len(self.study.sites) + 1
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while len(nodes := list(self.grid.get_node_ids())) < count:
            if time.monotonic() > deadline:
                raise ProtocolError(f"Only {len(nodes)} of the study's {count} parties connected.")
            time.sleep(_POLL_SECONDS)
        replies = self.ask("join", {}, dict.fromkeys(nodes, "A party"))
        joined = dict(sorted(replies, key=lambda reply: int(reply[1]["party"])))
        if [int(reply["party"]) for reply in joined.values()] != list(range(count)):
            raise ProtocolError("The nodes that joined are not the study's parties, once each.")
        return joined


def server_app(study: Study, folder: Path, seed: int | None, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, _: Context) -> None:
        coordinate(grid, study, folder, seed, progress)

    return app


def coordinate(
    grid: Courier, study: Study, folder: Path, seed: int | None, progress: Progress
) -> None:
    """Run the main job and write the coordinator's results to `folder`."""
    model = build_model(study)
    parties = _Parties(grid, study, parameter_count(study))
    joined = parties.join()
    *site_nodes, validator_node = joined
    sites = {node: f"Site {name}" for node, name in zip(site_nodes, study.sites, strict=True)}
    validator = {validator_node: "The validator"}

    checkpoint = start = first_checkpoint(model, stream(seed, "coordinator", "start").normal)
    weights, rounds = site_weights(study), study.training.rounds
    updates = np.empty((rounds, len(sites), len(start)), dtype=np.float32)
    for number in range(rounds):
        progress("Training", number, rounds)
        replies = dict(
            parties.ask("train", {"round": np.array(number), "checkpoint": checkpoint}, sites)
        )
        updates[number] = [replies[node]["update"] for node in sites]
        checkpoint = advance(checkpoint, updates[number], weights)
    progress("Training", rounds, rounds)
    trajectory = Trajectory.replay(start, updates, weights)
    trajectory_files.save(folder / "trajectory", study, trajectory)

    progress("Valuing sites", 0, 1)
    ((_, release),) = parties.ask("validate", {"start": start, "updates": updates}, validator)
    progress("Valuing sites", 1, 1)

    progress("Valuing records", 0, len(sites))
    scored = parties.ask("score", {"checkpoints": trajectory.checkpoints}, sites)
    for done, _ in enumerate(scored, start=1):
        progress("Valuing records", done, len(sites))

    spent = dict(parties.ask("spent", {}, sites | validator))
    epsilons = [float(spent[node]["epsilon"]) for node in sites | validator]
    epsilons = [epsilon if epsilon >= 0 else math.inf for epsilon in epsilons]
    outcome.save_model(folder, study, checkpoint)
    multipliers = [float(joined[node]["noise_multiplier"]) for node in sites]
    outcome.save_summary(folder, study, release, epsilons, multipliers, seed)
