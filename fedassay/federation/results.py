"""A finished run, read back from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedassay.errors import InputError
from fedassay.federation.folders import Folders
from fedassay.files import read_json
from fedassay.text import listing

_NUMBERS = ("value", "value_sd", "suspicion", "sketch_sd", "label_probability")


def read_table(path: Path) -> pd.DataFrame:
    """A results table. Ids and names stay text, even `007` and `NA`."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    numbers = {
        name: [float(cell or "nan") for cell in table[name]] for name in _NUMBERS if name in table
    }
    return table.assign(**numbers)


@dataclass(frozen=True)
class Result:
    """The results in the folder `out`. In a simulation, one caller may see every party's."""

    out: Path

    @property
    def summary(self) -> dict[str, Any]:
        """The coordinator's `summary.json`."""
        return read_json(self._folders.coordinator / "summary.json")

    @property
    def sites(self) -> pd.DataFrame:
        """Columns `site`, `value` and `value_sd`, in the study's order."""
        return read_table(self._folders.coordinator / "sites.csv")

    def records(self, site: str) -> pd.DataFrame:
        """Columns `id`, `value`, `value_sd`, `suspicion` and `note`, in the order of the input."""
        if site not in (sites := self.summary["sites"]):
            raise InputError(f"The run has no site {site!r}. Its sites are {listing(sites)}.")
        return read_table(self._folders.site(site) / "values.csv")

    @property
    def _folders(self) -> Folders:
        return Folders(Path(self.out))
