"""A node's own configuration, and its verdict on a study. No other party has a say in either."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from fedassay.data.public_table import require_apart
from fedassay.data.records import require_same_records
from fedassay.deployment import network
from fedassay.documents import parse, read_toml
from fedassay.errors import InputError, RefusedError
from fedassay.federation.capacity import require_fit_model
from fedassay.pins import Address, Certificate, der, locate
from fedassay.sections import Delta, Finite, Holding, Name, Party, Section
from fedassay.secure.identity import Identity, fingerprint, load_identity
from fedassay.secure.ledger import Budget, Ledger
from fedassay.study import Study
from fedassay.text import listing

if TYPE_CHECKING:
    from fedassay.nodes.node import Node
    from fedassay.nodes.workers import Workers


class Policy(Section):
    """`epsilon` and `delta` are the data set's budget over all studies."""

    epsilon: Annotated[Finite, Field(gt=0)]
    delta: Delta
    protections: Annotated[tuple[Literal["mpc", "noise", "public"], ...], Field(min_length=1)]
    dealers: tuple[Certificate, ...] = ()
    factories: tuple[Name, ...] = ()
    exact_quotes: Annotated[bool, Field(strict=True)] = False
    public_records: Annotated[bool, Field(strict=True)] = False


class Config(Section):
    key: Path
    ledger: Path
    listen: Address | None = None
    data: Holding
    policy: Policy


def load_config(path: Path) -> Config:
    """Paths in the file are relative to it."""
    folder = path.absolute().parent
    config = parse(Config, read_toml(path), str(path), folder)
    if config.data.path is None:
        raise InputError(f"{path}: data.path: this key is required.")
    located = {
        "key": locate(config.key, folder),
        "ledger": locate(config.ledger, folder),
        "data": config.data.with_paths(lambda given: locate(given, folder)),
    }
    return config.model_copy(update=located)


def open_ledger(config: Config) -> Ledger:
    if not config.ledger.exists():
        raise RefusedError(
            f"{config.ledger}: there is no ledger. If this data set has ever been in a study, "
            "restore its ledger. Otherwise start one with `fedassay budget CONFIG --create`."
        )
    return Ledger(config.ledger)


@dataclass(frozen=True)
class Admission:
    """A study that the policy allows, and this node's part in it."""

    study: Study
    identity: Identity
    number: int
    party: Party
    ledger: Ledger
    lifetime: Budget

    @property
    def title(self) -> str:
        return list(self.study.parties)[self.number]

    @property
    def validates(self) -> bool:
        return self.number == len(self.study.sites)

    def node(self, folder: Path, workers: "Workers") -> "Node":
        """This party at work in `folder`, with the records that any run there began with."""
        from fedassay.nodes.node import Node  # It loads torch, which a refusal need not wait for.

        node = Node(
            self.study,
            network.roster(self.study),
            self.identity,
            self.party,
            folder,
            self.ledger.path,
            self.lifetime,
            workers,
            network.dealers(self.study, self.number),
        )
        require_same_records(folder, node.records, node.party)
        return node

    def require_approved(self) -> None:
        digest, approved = self.study.digest(), self.ledger.approvals()
        if digest not in approved:
            namesake = any(x.content["name"] == self.study.name for x in approved.values())
            cause = "differs from the approved one of that name" if namesake else "is not approved"
            raise RefusedError(
                f"Study {self.study.name}, with hash {digest[:12]}, {cause}. This node's steward "
                "can review it with `fedassay approve`."
            )


def admit(study: Study, config: Config) -> Admission:
    """Refuse a study that the policy or the budget forbids. No record is read."""
    network.require_deployable(study)
    identity, policy = load_identity(config.key), config.policy
    title = network.role_of(study, identity, study.parties, "a site or the validator")
    number, protection = list(study.parties).index(title), study.validation.protection
    network.require_current(study, [title, *(each.name for each in network.dialled(study, number))])
    if protection not in policy.protections:
        raise RefusedError(
            f"The study uses protection {protection}, and this node's policy accepts only "
            f"{listing(policy.protections)}."
        )
    for dealer in network.dealers(study, number).values():
        if dealer.certificate not in map(der, policy.dealers):
            raise RefusedError(
                f"This node's policy does not list {dealer.name}, whose certificate has "
                f"fingerprint {fingerprint(dealer.certificate)}."
            )
    if (factory := study.model.factory) and factory not in policy.factories:
        raise RefusedError(f"This node's policy does not allow the model factory {factory}.")
    if study.quote and not (study.quote.price or number < len(study.sites) or policy.exact_quotes):
        raise RefusedError(
            "Without `price`, a seller that colludes with its dealer could unmask this node's "
            "exact gradient. The policy allows that only with `exact_quotes = true`."
        )
    cost, lifetime = Budget(*study.cost(number)), Budget(policy.epsilon, policy.delta)
    if cost.epsilon == math.inf:
        if not policy.public_records:
            raise RefusedError(
                "The study treats this node's records as public, and would release them or their "
                "exact gradient. The policy allows that only with `public_records = true`."
            )
        lifetime = Budget(math.inf, math.inf)
    ledger = open_ledger(config)
    ledger.require_room(study.run_of(number), cost, lifetime)
    party = study.parties[title].model_copy(update=dict(config.data))
    require_apart(study, {title: party})
    # The device is the node's own choice, and a factory must be installed, not lie by the study.
    installed = study.model.model_copy(update={"code": None})
    study = study.model_copy(update={"device": "cpu", "model": installed})
    require_fit_model(study)
    return Admission(study, identity, number, party, ledger, lifetime)
