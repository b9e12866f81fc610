"""The process that hosts a simulation: Ray, Flower's engine and the loopback endpoints.

`supervisor.py` starts it. It reads one job from standard input, and writes events as lines of
JSON to a pipe. When standard input closes, for any reason, it ends itself and all it started.
"""

import json
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fedassay.errors import FedassayError
from fedassay.federation.folders import Folders
from fedassay.federation.processes import adopt_orphans, end_descendants
from fedassay.federation.progress import Progress
from fedassay.nodes.embedded_ray import embedded_ray
from fedassay.sizing import trajectory_bytes
from fedassay.study import parse_study


def _simulate(job: dict[str, Any], scratch: Path, progress: Progress) -> None:
    study, folders, seed = parse_study(job["study"]), Folders(Path(job["out"])), job["seed"]
    with embedded_ray(scratch, largest_message=trajectory_bytes(study)) as cpus:
        # These take seconds, which Ray's own processes use to finish starting.
        from flwr.simulation import run_simulation

        from fedassay.federation.client_app import client_app
        from fedassay.federation.loopback import federation
        from fedassay.federation.server_app import server_app
        from fedassay.nodes.workers import on_ray

        with federation(study, folders, scratch, on_ray, seed) as parties:
            run_simulation(
                server_app(study, folders.coordinator, seed, progress),
                client_app(parties.locate),
                num_supernodes=len(parties.parties),
                # One actor runs the parties in turn, and leaves the cores to their Ray tasks.
                backend_config={"client_resources": {"num_cpus": cpus, "num_gpus": 0}},
            )


def _leave(scratch: Path) -> NoReturn:
    end_descendants()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Flower's threads would keep an ordinary exit waiting.


def _after_input_closes(action: Callable[[], None]) -> None:
    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    adopt_orphans()
    pipe, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(pipe, False)

    def emit(**event: object) -> None:
        os.write(pipe, f"{json.dumps(event)}\n".encode())

    try:
        job = json.loads(sys.stdin.readline())
        _after_input_closes(lambda: _leave(scratch))
        _simulate(job, scratch, lambda *step: emit(progress=step))
        emit(status=0)
    except FedassayError as error:
        emit(status=error.exit_status, message=str(error))
    except Exception as error:
        traceback.print_exc()
        emit(status=1, message=f"The simulation failed: {error}")
    finally:
        _leave(scratch)


if __name__ == "__main__":
    main()
