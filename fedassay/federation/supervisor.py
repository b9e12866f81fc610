"""Runs a simulation in a process of its own.

Ray, Flower and CrypTen all keep process-wide state, and two of them must be configured before
they are imported. Keeping them in a child leaves the caller's interpreter, and any Ray that it
runs, untouched. It also gives one process whose end takes every other with it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fedassay.errors import FedassayError, RefusedError
from fedassay.federation.folders import Folders
from fedassay.federation.processes import end_session
from fedassay.federation.progress import Progress
from fedassay.nodes.embedded_ray import silent_environment
from fedassay.study import Study

_LONGEST_TEMP_PATH = 20  # Ray puts sockets below it, and a socket's path has about 100 bytes.
_EXIT_SECONDS = 15


def run_engine(study: Study, folders: Folders, seed: int | None, progress: Progress) -> None:
    """Run the study to its end, or raise the error that stopped it."""
    job = {"study": study.model_dump(), "out": folders.root.absolute(), "seed": seed}
    ending = {"status": 1, "message": "The simulation stopped, perhaps for lack of memory."}
    with tempfile.TemporaryFile() as log:
        with _engine(json.dumps(job, default=str), log) as events:
            for event in map(json.loads, events):
                if "progress" in event:
                    progress(*event["progress"])
                else:
                    ending = event
                    break
        if ending["status"] == RefusedError.exit_status:
            raise RefusedError(ending["message"])
        if ending["status"]:
            log.seek(0)
            (kept := folders.root / "engine.log").write_bytes(log.read())
            raise FedassayError(f"{ending['message']} The simulation's own log is {kept}.")


@contextlib.contextmanager
def _engine(job: str, log: IO[bytes]) -> Iterator[IO[str]]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    reading, writing = os.pipe()
    with (
        open(reading, encoding="utf-8") as events,
        tempfile.TemporaryDirectory(
            prefix="fa-", dir=parent, ignore_cleanup_errors=True
        ) as scratch,
    ):
        try:
            # In a session of its own, Ctrl-C reaches only this process, which then cleans up.
            engine = subprocess.Popen(
                [sys.executable, "-m", "fedassay.federation.engine", str(writing), scratch],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                cwd=scratch,
                env=silent_environment(os.environ, Path(scratch)),
                start_new_session=True,
            )
        finally:
            os.close(writing)
        lifeline = engine.stdin
        assert lifeline is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                lifeline.write(f"{job}\n".encode())
                lifeline.flush()
            yield events
        finally:
            try:
                with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
                    lifeline.close()
                    engine.wait(_EXIT_SECONDS)
            finally:
                engine.kill()
                end_session(engine.pid)
                engine.wait()
