"""What the commands share: their usual arguments, and their exit statuses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedassay.errors import FedassayError
from fedassay.text import printable

StudyPath = Annotated[Path, typer.Argument(metavar="STUDY", help="The study file, in TOML.")]
Out = Annotated[
    Path,
    typer.Option(
        metavar="DIR", help="A new or empty folder for results, or an unfinished run to continue."
    ),
]
Seed = Annotated[
    int | None,
    typer.Option(metavar="N", help="Make the run repeatable, and therefore not private."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier run in the output folder.")
]


@contextmanager
def exit_statuses() -> Iterator[None]:
    try:
        yield
    except (FedassayError, OSError) as error:
        status = getattr(error, "exit_status", 1)
        print(
            f"{'Refused' if status == 3 else 'Error'}: {printable(str(error), most=None)}",
            file=sys.stderr,
        )
        raise typer.Exit(status) from None
    except KeyboardInterrupt:
        print(
            "Interrupted. Anything already spent is in each party's ledger, and the same command "
            "continues a run.",
            file=sys.stderr,
        )
        raise typer.Exit(1) from None
