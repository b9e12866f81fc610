"""The study file: everything that the parties agree on before a run, and all of it public."""

import hashlib
import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fedassay.errors import InputError
from fedassay.sections import (
    Device,
    Feature,
    Label,
    Model,
    Name,
    Party,
    Section,
    Table,
    Training,
    Validation,
    ValidatorParty,
    Valuation,
    require_distinct,
)
from fedassay.text import read_text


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
    validator: ValidatorParty
    sites: Annotated[dict[str, Party], Field(min_length=1)]

    @field_validator("sites")
    @classmethod
    def _names_suit_folders(cls, sites: dict[str, Party]) -> dict[str, Party]:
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
        for role, column in (("label", self.label.column), ("id", self.table.id)):
            if column in self.features:
                raise ValueError(f"the {role} column {column!r} cannot also be a feature")
        if self.table.id == self.label.column:
            raise ValueError(f"column {self.table.id!r} cannot be both the id and the label")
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
        sites = {f"site {name}": site for name, site in self.sites.items()}
        return sites | {f"validator {self.validator.name}": self.validator}

    def with_paths(self, locate: Callable[[Path], Path]) -> "Study":
        sites = {name: site.with_paths(locate) for name, site in self.sites.items()}
        return self.model_copy(
            update={"sites": sites, "validator": self.validator.with_paths(locate)}
        )

    @property
    def inputs(self) -> int:
        """The length of one encoded record."""
        return sum(feature.width for feature in self.features.values())

    @property
    def records(self) -> int:
        """The declared records of all sites together."""
        return sum(site.records for site in self.sites.values())

    def not_private_because(self, seed: int | None) -> list[str]:
        """Why a run of this study has no privacy guarantee; empty when it has one."""
        private_set = self.validation.protection != "public"
        reasons = {
            "it used a seed, and whoever knows the seed can remove the noise": seed is not None,
            "training added no noise": self.training.epsilon == math.inf,
            "the validator added no noise": private_set and self.validation.epsilon == math.inf,
        }
        return [reason for reason, applies in reasons.items() if applies]

    def cautions(self) -> list[str]:
        """Settings that make the guarantee weaker than it looks."""
        sizes = {"training": (self.training.delta, max(s.records for s in self.sites.values()))}
        if self.validation.protection != "public":
            sizes["validation"] = (self.validation.delta, self.validator.records)
        return [
            f"The {table} delta of {delta:g} is too large for a party with {records} records: it "
            "allows some to be exposed outright. Set it well below 1 / records."
            for table, (delta, records) in sizes.items()
            if delta * records >= 1
        ]

    def public(self) -> dict[str, Any]:
        """The study without what is local to one party: its files and its hardware."""
        local = set(Party.model_fields) - {"records"}
        return self.model_dump(
            exclude={"device": True, "validator": local, "sites": {"__all__": local}}
        )

    def digest(self) -> str:
        """SHA-256 of the public study. Order counts, as it fixes the model's inputs and outputs."""
        return hashlib.sha256(json.dumps(self.public()).encode()).hexdigest()


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read and check a study file. Data paths in it are relative to the file.

    Raises `InputError`, naming the file and key, when the study is wrong.
    """
    path = Path(path)
    try:
        given = tomllib.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        escape = re.search(r"Unescaped|hex value|scalar value", str(error))
        hint = " Write paths with / or between single quotes." if escape else ""
        raise InputError(f"{path}: not valid TOML: {error}.{hint}") from None
    study = parse_study({"name": path.stem, **given}, source=str(path))
    folder = path.absolute().parent
    return study.with_paths(
        lambda given: folder / os.path.expanduser(str(given).replace("\\", "/"))
    )


def parse_study(given: dict[str, Any], source: str = "study") -> Study:
    """Check a study given as plain tables, reporting its first problem."""
    try:
        return Study.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(
        str(part)
        for part in problem["loc"]
        if isinstance(part, str) and not re.match(r"constrained-|tuple\[", part)
    )
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        cause = "this key is required"
    elif problem["type"] == "too_short":
        cause = "must not be empty"
    else:
        cause = re.sub(r"^(Input|String) should", "must", problem["msg"])
        cause = re.sub(r"a valid dictionary.*", "a table", cause).replace("valid tuple", "list")
        cause += f", but is {problem['input']!r}"
    ending = "" if cause.endswith((".", "?")) else "."
    raise InputError(f"{source}: {key + ': ' if key else ''}{cause}{ending}")
