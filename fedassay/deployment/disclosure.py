"""What a steward reads before approving. `nodes/releases.py` is the code's side of this list."""

import math
from dataclasses import dataclass

from fedassay.deployment import network
from fedassay.deployment.policy import Admission
from fedassay.nodes.releases import VALIDATOR_SHARES
from fedassay.pins import der
from fedassay.secure.identity import fingerprint
from fedassay.secure.ledger import total
from fedassay.sizing import direction_shape, parameter_count
from fedassay.text import listing

_FREE = "none: public"
_EVERYONE = f"{network.COORDINATOR}, and through it all parties"


@dataclass(frozen=True)
class Outgoing:
    """One kind of message. `action` is the request that it answers."""

    action: str
    what: str
    to: str
    cost: str


def outgoing(admission: Admission) -> list[Outgoing]:
    hub = network.COORDINATOR
    own = _from_validator(admission) if admission.validates else _from_site(admission)
    dealers = dict.fromkeys(network.dealers(admission.study, admission.number).values())
    return [
        Outgoing(
            "join",
            "Its number in the study, once its file has passed the checks",
            hub,
            _FREE,
        ),
        *own,
        *(
            Outgoing("score", "The study's hash, a session name and declared sizes", x.name, _FREE)
            for x in dealers
        ),
        Outgoing("spent", "The epsilon that it has spent in this run", hub, _FREE),
        Outgoing("finish", "An empty reply, when the run ends", hub, _FREE),
        Outgoing("each", "Signatures, its ledger's salted head, and heartbeats", hub, _FREE),
        Outgoing("each", "A refusal by policy or budget, or one fixed line on failure", hub, _FREE),
    ]


def _from_site(admission: Admission) -> list[Outgoing]:
    study, training = admission.study, admission.study.training
    validator = list(study.parties)[-1]
    messages = [
        Outgoing(
            "train",
            f"{training.rounds} model updates of {parameter_count(study):,} numbers, each from "
            f"{training.local_steps} DP-SGD steps",
            _EVERYONE,
            f"epsilon {training.epsilon:g} and delta {training.delta:g} in all",
        ),
        Outgoing("score", "The hashes of the study and the checkpoints", validator, _FREE),
        Outgoing("score", "An empty reply: its values stay here", network.COORDINATOR, _FREE),
    ]
    if study.earlier:
        del messages[0]
    if dealer := study.dealer_of(list(study.sites)[admission.number]):
        cost = f"none, UNLESS dealer {dealer} colludes with {validator}: they could unmask them"
        messages.append(Outgoing("score", "Every record's gradients, masked", validator, cost))
    return messages


def _from_validator(admission: Admission) -> list[Outgoing]:
    study, validation = admission.study, admission.study.validation
    public = validation.protection == "public"

    def cost(*releases: str) -> str:
        if study.reuses_direction:
            return "none: the same answer as in the earlier run"
        share = sum(VALIDATOR_SHARES[name][0] for name in releases)
        return "UNLIMITED: no noise" if public else f"{share:.0%} of the run's privacy cost"

    masked = ", masked. Assume that sites can recover it" if validation.protection == "mpc" else ""
    kind = "exact" if public else "noised"
    return [
        Outgoing(
            "validate",
            f"Each site's {kind} value, in all and by round",
            _EVERYONE,
            cost("site_values"),
        ),
        Outgoing(
            "score",
            f"The {kind} direction of {math.prod(direction_shape(study)):,} numbers{masked}",
            f"each site; its length to {network.COORDINATOR}",
            cost("direction"),
        ),
        Outgoing(
            "validate",
            f"Error bars, which show its {kind} record count and clips",
            _EVERYONE,
            cost("count", "direction_clip", "site_clip"),
        ),
    ]


def terms(admission: Admission) -> dict[str, str]:
    """The facts that the approval rests on, by heading."""
    study, party = admission.study, admission.party
    epsilon, delta = study.cost(admission.number)
    others = admission.ledger.reservations()
    others.pop(study.run_of(admission.number), None)
    before = total([each.budget for each in others.values()])
    rows = [f"{name} = {listing(words)}" for name, words in party.where.items()]
    rows += [f"rows {party.rows[0]} to {party.rows[1]}"] if party.rows else []
    return {
        "Study": f"{study.name}. {study.description}".strip(),
        "Hash": study.digest(),
        "This node": f"{admission.title}, which declares at most {party.records:,} records",
        "Records": f"{party.path}" + (f" ({'; '.join(rows)})" if rows else ""),
        "Columns": ", ".join([f"{study.label.column} (the label)", *study.features]),
        **(
            {"Values again": f"the run of study {study.original.digest()}"} if study.earlier else {}
        ),
        "Model": study.model.factory or study.model.kind,
        "Protection": study.validation.protection,
        "Connects to": "; ".join(
            f"{each.name} at {each.host}:{each.port}"
            for each in network.dialled(study, admission.number)
        ),
        "Cost": f"epsilon {epsilon:g} and delta {delta:g} for each {study.unit}, at most",
        "Budget": f"epsilon {before.epsilon + epsilon:.4g} of {admission.lifetime.epsilon:g} and "
        f"delta {before.delta + delta:.3g} of {admission.lifetime.delta:g} used after this study",
    }


def fingerprints(admission: Admission) -> dict[str, str]:
    pins = admission.study.certificates
    return {title: fingerprint(der(certificate)) for title, certificate in pins.items()}
