"""Private, federated data valuation.

    result = fedassay.simulate(fedassay.load_study("study.toml"), out="run")
    result.sites, result.records("ITAL")

The names in `__all__` are the public API. They load on first use, so that importing is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedassay.errors import FedassayError, InputError, RefusedError, StudyWarning

if TYPE_CHECKING:
    from fedassay.api import revalue, simulate
    from fedassay.federation.results import Result
    from fedassay.prediction import load_model
    from fedassay.study import Study, load_study
    from fedassay.valuation.local import value_records

__version__ = "0.1.0"
__all__ = [
    "FedassayError",
    "InputError",
    "RefusedError",
    "Result",
    "Study",
    "StudyWarning",
    "load_model",
    "load_study",
    "revalue",
    "simulate",
    "value_records",
]

_HOMES = {
    "Result": "federation.results",
    "Study": "study",
    "load_study": "study",
    "load_model": "prediction",
    "revalue": "api",
    "simulate": "api",
    "value_records": "valuation.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedassay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedassay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
