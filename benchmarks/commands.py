"""Wall time and peak memory of whole commands, over all of their processes.

python benchmarks/commands.py [STUDY ...]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("fedassay"))


def measure(*arguments):
    """Seconds, and the peak sum of resident memory in GB, which counts shared pages repeatedly."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        job = psutil.Popen([COMMAND, *map(str, arguments)], stdout=output, stderr=output)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [job, *job.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.2)
        if job.returncode:
            output.seek(0)
            sys.exit(output.read())
    return time.perf_counter() - start, peak / 1e9


def help_seconds():
    start = time.perf_counter()
    subprocess.run([COMMAND, "--help"], capture_output=True, check=True)
    return time.perf_counter() - start


def main():
    print(f"fedassay --help: {statistics.median(help_seconds() for _ in range(9)):.2f} s")
    jobs = ([job, study] for study in sys.argv[1:] for job in ("simulate", "audit"))
    for arguments in (["demo"], *jobs):
        with tempfile.TemporaryDirectory() as out:
            seconds, memory = measure(*arguments, "--out", out)
        print(f"fedassay {' '.join(arguments)}: {seconds:.0f} s, {memory:.1f} GB")


if __name__ == "__main__":
    main()
