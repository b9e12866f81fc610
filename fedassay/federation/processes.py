"""Ending the processes that a simulation started, and no others."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Sequence

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SWEEPS = 5


def adopt_orphans() -> None:
    """On Linux, keep a dead child's children among this process's descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    """Sweep more than once, as a process may start another while it is being ended."""
    for _ in range(_SWEEPS):
        if not (found := psutil.Process().children(recursive=True)):
            return
        _end(found)


def end_session(leader: int) -> None:
    """End what is left in the session of a child that was started as its leader."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if process.pid != leader and os.getsid(process.pid) == leader:
                members.append(process)
    _end(members)


def _end(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
