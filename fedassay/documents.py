"""TOML files that people write, checked against a model with errors that name the key."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedassay.errors import InputError
from fedassay.text import read_text

Checked = TypeVar("Checked", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        escape = re.search(r"Unescaped|hex value|scalar value", str(error))
        hint = " Write paths with / or between single quotes." if escape else ""
        raise InputError(f"{path}: not valid TOML: {error}.{hint}") from None


def parse(
    model: type[Checked], given: dict[str, Any], source: str, folder: Path | None = None
) -> Checked:
    """Check plain tables and report their first problem. Certificates are found from `folder`."""
    try:
        return model.model_validate(given, context=folder)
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
