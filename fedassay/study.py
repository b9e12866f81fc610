"""The study file: everything that the parties agree on before a run, and all of it public."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from fedassay.documents import parse, read_toml
from fedassay.pins import locate, public_key
from fedassay.sections import (
    Device,
    Earlier,
    Feature,
    Federation,
    Holding,
    Label,
    Model,
    Name,
    Party,
    Section,
    Server,
    SiteParty,
    Table,
    Training,
    Validation,
    ValidatorParty,
    Valuation,
    require_distinct,
)
from fedassay.text import listing


class Study(Section):
    """A checked study. Get one from `load_study`."""

    name: Name
    description: Annotated[str, Field(strict=True)] = ""
    synthetic: Annotated[bool, Field(strict=True)] = False
    device: Device = "cpu"
    table: Table = Table()
    label: Label
    features: Annotated[dict[str, Feature], Field(min_length=1)]
    model: Model = Model()
    training: Training = Training()
    validation: Validation = Validation()
    valuation: Valuation = Valuation()
    earlier: Earlier | None = None
    federation: Federation = Federation()
    coordinator: Server | None = None
    dealers: dict[Name, Server] = Field(default_factory=dict)
    validator: ValidatorParty
    sites: Annotated[dict[str, SiteParty], Field(min_length=1)]

    @field_validator("sites")
    @classmethod
    def _names_suit_folders(cls, sites: dict[str, SiteParty]) -> dict[str, SiteParty]:
        for name in sites:
            if not re.fullmatch(r"[^\W_][\w .,&'()+-]{0,59}(?<![ .])", name):
                raise ValueError(
                    f"{name!r} cannot name a site's folder. Start with a letter or digit, and use "
                    "up to 60 letters, digits, spaces, dots, hyphens and underscores"
                )
        require_distinct("site", (name.casefold() for name in sites))
        return sites

    @model_validator(mode="after")
    def _check(self) -> Self:
        for role, column in (
            ("label", self.label.column),
            ("id", self.table.id),
            ("patient", self.table.patient),
        ):
            if column in self.features:
                raise ValueError(f"the {role} column {column!r} cannot also be a feature")
        if self.table.id == self.label.column:
            raise ValueError(f"column {self.table.id!r} cannot be both the id and the label")
        if not self.table.patient and any(party.patients for party in self.parties.values()):
            raise ValueError("`patients` needs the column that names them, in [table] patient")
        if self.image and len(self.features) > 1:
            raise ValueError("an image must be the study's only feature")
        if self.model.kind == "cnn" and not self.image:
            raise ValueError('kind = "cnn" needs a feature with the `shape` of an image')
        if (
            self.model.kind == "cnn"
            and self.image
            and min(self.image[1:]) < 2 ** len(self.model.channels)
        ):
            raise ValueError("the image is too small to be halved once for each of `channels`")
        asked, rounds = self.valuation.checkpoints, self.training.rounds
        if isinstance(asked, tuple) and list(asked) != sorted({*asked, rounds})[: len(asked)]:
            raise ValueError(f"valuation.checkpoints must rise, and be at most the {rounds} rounds")
        return self

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.quorum > len(self.sites):
            raise ValueError(f"federation.quorum is more than the {len(self.sites)} sites")
        for name, site in self.sites.items():
            if site.dealer is not None and site.dealer not in self.dealers:
                known = listing(self.dealers) or "none"
                raise ValueError(
                    f"site {name}'s dealer {site.dealer!r} is not in [dealers] ({known})"
                )
        pinned = [(title, pin) for title, pin in self.certificates.items() if pin]
        for (one, pin), (other, other_pin) in itertools.combinations(pinned, 2):
            if public_key(pin) == public_key(other_pin):
                raise ValueError(
                    f"{one} and {other} have the same key, and each role needs its own"
                )
        return self

    @property
    def certificates(self) -> dict[str, str | None]:
        """What the study pins for every role, by title."""
        servers = {f"dealer {name}": dealer for name, dealer in self.dealers.items()}
        pins = {title: role.certificate for title, role in (self.parties | servers).items()}
        return pins | {
            "the coordinator": self.coordinator.certificate if self.coordinator else None
        }

    def dealer_of(self, site: str) -> str | None:
        """The name of a site's dealer, which need not be given if there is only one."""
        only = next(iter(self.dealers)) if len(self.dealers) == 1 else None
        return (self.sites[site].dealer or only) if self.validation.protection == "mpc" else None

    @property
    def on_one_machine(self) -> bool:
        return not self.coordinator or self.coordinator.address.startswith(("127.", "localhost:"))

    @property
    def quorum(self) -> int:
        return self.federation.quorum or len(self.sites)

    @property
    def original(self) -> "Study":
        """The study that did the training."""
        return (
            self.model_copy(update={**dict(self.earlier), "earlier": None})
            if self.earlier
            else self
        )

    @property
    def reuses_direction(self) -> bool:
        """Whether the validator's releases in the earlier run serve this one too."""
        paid = self.validation.budget < math.inf
        return paid and self.earlier is not None and self._releases == self.original._releases

    @property
    def _releases(self) -> list[object]:
        """All that decides the validator's releases for a given trajectory."""
        rules, ends = self.valuation, [rounds.stop for rounds in self.stretches]
        cost = [self.validation.budget, self.validation.delta]
        return [rules.second_order, ends, rules.sketch, rules.sketch_seed, *cost]

    def run_of(self, party: int) -> str:
        """What that party's ledger calls this run. Follow-ups with one direction share a name."""
        if party < len(self.sites) or not self.earlier or self.reuses_direction:
            return self.digest()
        named = json.dumps([self.original.digest(), self._releases])
        return hashlib.sha256(named.encode()).hexdigest()

    def cost(self, party: int) -> tuple[float, float]:
        """The most epsilon and delta that party number `party` spends."""
        if party < len(self.sites):
            return (0.0, 0.0) if self.earlier else (self.training.epsilon, self.training.delta)
        if self.reuses_direction:
            return 0.0, 0.0
        return self.validation.budget, self.validation.delta

    @property
    def image(self) -> tuple[int, int, int] | None:
        """Channels, height and width, in a study of images."""
        for feature in self.features.values():
            if feature.shape:
                return (*feature.shape, 1)[2], feature.shape[0], feature.shape[1]
        return None

    @property
    def stretches(self) -> list[range]:
        """The runs of rounds that are each scored as one, with rounds counted from 0."""
        asked, rounds = self.valuation.checkpoints or self.training.rounds, self.training.rounds
        if isinstance(asked, int):
            asked = tuple(
                math.ceil(rounds * (n + 1) / min(asked, rounds)) for n in range(min(asked, rounds))
            )
        return [range(*ends) for ends in itertools.pairwise(sorted({0, *asked, rounds}))]

    @property
    def parties(self) -> dict[str, Party]:
        """The sites and then the validator, by the titles that messages use."""
        sites: dict[str, Party] = {f"site {name}": site for name, site in self.sites.items()}
        return sites | {f"validator {self.validator.name}": self.validator}

    def with_paths(self, locate: Callable[[Path], Path]) -> "Study":
        sites = {name: site.with_paths(locate) for name, site in self.sites.items()}
        others = {key: getattr(self, key).with_paths(locate) for key in ("validator", "model")}
        return self.model_copy(update={"sites": sites, **others})

    @property
    def outputs(self) -> int:
        return len(self.label.classes) or 1

    @property
    def by_patient(self) -> bool:
        """Whether one patient may have several rows."""
        return self.table.patient not in (None, self.table.id)

    @property
    def unit(self) -> str:
        return "patient" if self.table.patient else "row"

    @property
    def inputs(self) -> int:
        """The length of one encoded record."""
        return sum(feature.width for feature in self.features.values())

    @property
    def units(self) -> int:
        """The declared patients, or else records, of all sites together."""
        return sum(site.units for site in self.sites.values())

    def not_private_because(self, seed: int | None) -> list[str]:
        """Why a run of this study has no privacy guarantee; empty when it has one."""
        private_set = self.validation.protection != "public"
        reasons = {
            "it used a seed, and whoever knows the seed can remove the noise": seed is not None,
            "training added no noise": self.training.epsilon == math.inf,
            "the validator added no noise": private_set and self.validation.epsilon == math.inf,
        }
        found = [reason for reason, applies in reasons.items() if applies]
        return (
            list(dict.fromkeys(found + self.original.not_private_because(seed)))
            if self.earlier
            else found
        )

    def cautions(self) -> list[str]:
        """Settings that make the guarantee weaker than it looks."""
        sizes = {"training": (self.training.delta, max(s.units for s in self.sites.values()))}
        if self.validation.protection != "public":
            sizes["validation"] = (self.validation.delta, self.validator.units)
        return [
            f"The {table} delta of {delta:g} is too large for a party with {records} records: it "
            "allows some to be exposed outright. Set it well below 1 / records."
            for table, (delta, records) in sizes.items()
            if delta * records >= 1
        ]

    def public(self, *, defaults: bool = True) -> dict[str, Any]:
        """The study without what is local to one party: its files and its hardware."""
        local = set(Holding.model_fields)
        return self.model_dump(
            exclude={
                "device": True,
                "model": {"weights", "code"},
                "validator": local,
                "sites": {"__all__": local},
            },
            exclude_defaults=not defaults,
        )

    def digest(self) -> str:
        """SHA-256 of the public study. Order counts, as it fixes the model's inputs and outputs.

        Keys at their defaults are left out, so a later version with more keys gets the same hash.
        """
        return hashlib.sha256(json.dumps(self.public(defaults=False)).encode()).hexdigest()

    def without_network(self) -> "Study":
        """The study without addresses and certificates, for parties that make their own."""
        pins = {"certificate", "address", "dealer"}
        unwanted: Any = {"validator": pins, "sites": {"__all__": pins}}
        unwanted |= {"coordinator": True, "dealers": True}
        return parse_study(self.model_dump(exclude=unwanted, warnings=False))


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read and check a study file. Data paths in it are relative to the file.

    Raises `InputError`, naming the file and key, when the study is wrong.
    """
    path = Path(path)
    folder = path.absolute().parent
    study = parse(Study, {"name": path.stem, **read_toml(path)}, str(path), folder)
    return study.with_paths(lambda given: locate(given, folder))


def parse_study(given: dict[str, Any], source: str = "study") -> Study:
    """Check a study given as plain tables, reporting its first problem."""
    return parse(Study, given, source)
