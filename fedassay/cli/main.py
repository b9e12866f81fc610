"""The `fedassay` command."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedassay import __version__
from fedassay.errors import FedassayError

app = typer.Typer(
    help="Private, federated data valuation: what each record and each hospital contributed.",
    epilog="Exit status: 0 success, 2 bad input, 3 refused by policy or budget, 1 otherwise.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They print local variables, which hold records.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Seed = Annotated[
    int | None,
    typer.Option(metavar="N", help="Make the run repeatable, and therefore not private."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier run in the output folder.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedassay {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except (FedassayError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from None
    except KeyboardInterrupt:
        print("Interrupted. Anything already spent is in each party's ledger.", file=sys.stderr)
        raise typer.Exit(1) from None


@app.command()
def simulate(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="The study file, in TOML.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for results.")],
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a study with every party on this machine."""
    with _exit_statuses():
        from fedassay.cli import terminal

        terminal.show_reports(terminal.run_study(study, out, seed=seed, overwrite=overwrite), out)


@app.command()
def demo(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new or empty folder. By default, fedassay-demo."),
    ] = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Run the same job on a synthetic federation with planted faults."""
    with _exit_statuses():
        from fedassay.cli.demo import run_demo

        run_demo(out, seed=seed, overwrite=overwrite)


def main() -> None:
    app(prog_name="fedassay")
