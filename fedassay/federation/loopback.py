"""Every party of a study on this machine, with real endpoints and throwaway certificates."""

import datetime
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context

from fedassay.federation.folders import Folders
from fedassay.nodes.cluster import OwnCluster
from fedassay.nodes.endpoints import dealer_endpoint, validator_endpoint
from fedassay.nodes.exchange import Links, largest_operand
from fedassay.nodes.node import Node
from fedassay.nodes.site import Site
from fedassay.nodes.validator import Validator
from fedassay.nodes.workers import Workers
from fedassay.sections import Party
from fedassay.secure.identity import Identity, create_identity
from fedassay.secure.ledger import Budget
from fedassay.study import Study

_CERTIFICATE_LIFETIME = datetime.timedelta(days=30)

# Flower sends the app to its actor afresh with every message. This keeps each party's records.
_located: dict[tuple[str, int], Site | Validator] = {}


@dataclass(frozen=True)
class Federation:
    """The sites in the study's order, and then the validator."""

    parties: list[Site | Validator]

    def locate(self, context: Context) -> Site | Validator:
        number = int(context.node_config["partition-id"])
        party = self.parties[number]
        return _located.setdefault((party.node.run, number), party)


@contextmanager
def federation(
    study: Study, folders: Folders, keys: Path, workers: Workers, seed: int | None
) -> Iterator[Federation]:
    """Start the endpoints. Each party's lifetime budget is the study's: its ledger is new."""
    run = secrets.token_hex(16)

    def identity(name: str) -> Identity:
        return create_identity(keys / f"{name}.pem", lifetime=_CERTIFICATE_LIFETIME)

    def node(party: Party, title: str, folder: Path, budget: Budget) -> Node:
        own = OwnCluster.of(party, study.device) or workers
        return Node(study, party, title, folder, run, budget, own, seed)

    def validator_node() -> Node:
        budget = Budget(study.validation.budget, study.validation.delta)
        return node(study.validator, f"validator {study.validator.name}", folders.validator, budget)

    def site_node(name: str) -> Node:
        budget = Budget(study.training.epsilon, study.training.delta)
        return node(study.sites[name], f"site {name}", folders.site(name), budget)

    validator = identity("validator")
    sites = {name: identity(f"site-{number}") for number, name in enumerate(study.sites)}
    certificates = {name: site.certificate for name, site in sites.items()}
    with ExitStack() as stack:
        dealer = None
        if study.validation.protection == "mpc":
            dealer = stack.enter_context(
                dealer_endpoint(
                    identity("dealer"),
                    validator.certificate,
                    certificates,
                    largest=largest_operand(study),
                )
            )
        endpoint = stack.enter_context(
            validator_endpoint(validator_node(), Links(validator, dealer), certificates)
        )
        parties = [
            Site(site_node(name), name, Links(site, dealer), endpoint)
            for name, site in sites.items()
        ]
        yield Federation([*parties, Validator(validator_node())])
