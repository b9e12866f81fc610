"""The study file: everything that the parties agree on before a run, and all of it public."""

import hashlib
import json
import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fedassay.errors import InputError
from fedassay.text import listing, read_text, suggestion

SMALLEST_EPSILON = 0.001
LARGEST_EPSILON = 10_000.0
INPUT_NORM = 3.0
# A linear model's loss has curvature at most (norm^2 + 1) / 2, and SGD is stable up to 2 over that.
STABLE_LEARNING_RATE = 4 / (INPUT_NORM**2 + 1)


def _spelling(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("must be text, a number, true or false")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _one_or_many(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _epsilon(value: float) -> float:
    if not value > 0:
        raise ValueError(f"must be positive, or inf to switch the noise off, but is {value:g}")
    if value != math.inf and not SMALLEST_EPSILON <= value <= LARGEST_EPSILON:
        raise ValueError(
            f"must lie between {SMALLEST_EPSILON:g} and {LARGEST_EPSILON:g}, or be inf, "
            f"but is {value:g}"
        )
    return value


def _require_distinct(what: str, words: Iterable[str]) -> None:
    for word, count in Counter(words).items():
        if count > 1:
            raise ValueError(f"{what} {word!r} is given more than once")


Spelling = Annotated[str, BeforeValidator(_spelling)]
Spellings = Annotated[tuple[Spelling, ...], BeforeValidator(_one_or_many)]
Name = Annotated[str, Field(strict=True, min_length=1)]
Count = Annotated[int, Field(strict=True, gt=0)]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Epsilon = Annotated[float, Field(strict=True), AfterValidator(_epsilon)]
Delta = Annotated[Finite, Field(ge=1e-30, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(key, cls.model_fields)
                hint = hint or f" The keys here are {listing(cls.model_fields)}."
                raise ValueError(f"unknown key {key!r}.{hint}")
        return given


class Table(_Section):
    """How every party's file is laid out."""

    id: Name | None = None
    patient: Name | None = None
    columns: tuple[Name, ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Ignoring this key would promise each patient a guarantee that only each row gets.
        if self.patient is not None and self.patient != self.id:
            raise ValueError(
                "`patient` is not supported: the guarantee is per row. "
                "Keep one row per patient and remove the key"
            )
        _require_distinct("column", self.columns or ())
        return self


class Label(_Section):
    """The outcome column. `classes` maps each class to its spellings in the files."""

    column: Name
    classes: dict[str, Annotated[Spellings, Field(min_length=1)]]
    missing: Spellings = ()

    @field_validator("classes", mode="before")
    @classmethod
    def _list_as_table(cls, classes: object) -> object:
        if not isinstance(classes, list | tuple):
            return classes
        names = [_spelling(name) for name in classes]
        _require_distinct("class", names)
        return {name: [name] for name in names}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.classes) < 2:
            raise ValueError("`classes` needs at least two classes")
        spellings = [word for words in self.classes.values() for word in words]
        _require_distinct("label", [*spellings, *self.missing])
        return self


class Feature(_Section):
    """A number with a public `range`, or a category with public `levels`."""

    range: tuple[Finite, ...] | None = None
    levels: Annotated[Spellings, Field(min_length=1)] | None = None
    missing: Spellings = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.range is None) == (self.levels is None):
            raise ValueError("give either `range` (for a number) or `levels` (for a category)")
        if self.range is not None and not (
            len(self.range) == 2 and 0 < self.range[1] - self.range[0] < math.inf
        ):
            raise ValueError("`range` must be [low, high], with low below high")
        _require_distinct("level", [*(self.levels or ()), *self.missing])
        return self

    @property
    def width(self) -> int:
        """Model inputs: one per level, or a number and its missing flag."""
        return len(self.levels) if self.levels else 2


class Model(_Section):
    kind: Literal["linear", "mlp"] = "linear"
    hidden: Annotated[tuple[Count, ...], BeforeValidator(_one_or_many), Field(min_length=1)] = (16,)
    activation: Literal["relu", "tanh", "gelu", "sigmoid"] = "relu"

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("hidden", "activation"):
            if self.kind == "linear" and getattr(self, key) != Model.model_fields[key].default:
                raise ValueError(f'`{key}` applies only to kind = "mlp"')
        return self


class Training(_Section):
    """Federated DP-SGD. Each site spends (`epsilon`, `delta`) over the whole run."""

    rounds: Annotated[Count, Field(le=10_000)] = 20
    local_steps: Annotated[Count, Field(le=10_000)] = 5
    sample_rate: Annotated[Finite, Field(gt=0, le=1)] = 0.2
    learning_rate: Annotated[Finite, Field(gt=0, le=1e6)] = STABLE_LEARNING_RATE
    clip: Annotated[Finite, Field(ge=1e-6, le=1e6)] = 3.0
    epsilon: Epsilon = 4.0
    delta: Delta = 1e-5


class Validation(_Section):
    """How the validation set is protected, and what the validator spends on it."""

    protection: Literal["mpc", "noise", "public"] = "mpc"
    epsilon: Epsilon = 1.0
    delta: Delta = 1e-5

    @property
    def budget(self) -> float:
        """The epsilon that calibrates the noise: a public set needs none."""
        return math.inf if self.protection == "public" else self.epsilon


class Valuation(_Section):
    method: Literal["in_run_shapley", "tracin"] = "in_run_shapley"
    order: Annotated[Count, Field(le=2)] | None = None
    suspicion: Literal["loss", "self_influence"] = "loss"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method == "tracin" and self.order == 2:
            raise ValueError('`tracin` is first order; use method = "in_run_shapley" for order 2')
        return self

    @property
    def second_order(self) -> bool:
        return self.method == "in_run_shapley" and self.order != 1


class Party(_Section):
    """A holder of records. `records` is a public upper bound; the rest locates its rows."""

    records: Annotated[Count, Field(le=1_000_000_000)]
    path: Path | None = None
    where: dict[str, Annotated[Spellings, Field(min_length=1)]] = {}
    decimal: Literal[".", ","] | None = None


class ValidatorParty(Party):
    name: Name = "validator"


class Study(_Section):
    """A checked study. Get one from `load_study`."""

    name: Name
    description: Annotated[str, Field(strict=True)] = ""
    synthetic: Annotated[bool, Field(strict=True)] = False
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
        _require_distinct("site", (name.casefold() for name in sites))
        return sites

    @model_validator(mode="after")
    def _check(self) -> Self:
        for role, column in (("label", self.label.column), ("id", self.table.id)):
            if column in self.features:
                raise ValueError(f"the {role} column {column!r} cannot also be a feature")
        if self.table.id == self.label.column:
            raise ValueError(f"column {self.table.id!r} cannot be both the id and the label")
        return self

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
        """The study without what is local to one party: where its rows are and how they read."""
        local = {"path", "where", "decimal"}
        return self.model_dump(exclude={"validator": local, "sites": {"__all__": local}})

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

    def located(party: Party) -> Party:
        if party.path is None:
            return party
        relative = os.path.expanduser(str(party.path).replace("\\", "/"))
        return party.model_copy(update={"path": path.absolute().parent / relative})

    sites = {name: located(site) for name, site in study.sites.items()}
    return study.model_copy(update={"validator": located(study.validator), "sites": sites})


def parse_study(given: dict[str, Any], source: str = "study") -> Study:
    """Check a study given as plain tables, reporting its first problem."""
    try:
        return Study.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"] if not isinstance(part, int))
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
