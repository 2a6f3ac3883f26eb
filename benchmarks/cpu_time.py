"""The CPU time of a command and of every process that it starts, Ray's included.

    python -m benchmarks.cpu_time dytag tune data.path=datasets/icews14

Ray does not wait for its workers, so `time` would miss them. This looks five times a second.
"""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import psutil


def cpu_seconds(command: Sequence[str]) -> dict[str, float]:
    """By the name of the process."""
    seen: dict[psutil.Process, tuple[str, float]] = {}
    with subprocess.Popen(command) as started:
        root = psutil.Process(started.pid)
        while started.poll() is None:
            with suppress(psutil.NoSuchProcess):
                seen[root] = ("the command", sum(root.cpu_times()[:2]))
                for process in root.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        seen[process] = (process.name(), sum(process.cpu_times()[:2]))
            time.sleep(0.2)
    if started.returncode:
        raise subprocess.CalledProcessError(started.returncode, command)
    totals: dict[str, float] = Counter()
    for name, seconds in seen.values():
        totals[name] += seconds
    return totals


if __name__ == "__main__":
    found = cpu_seconds(sys.argv[1:])
    for name, seconds in (*sorted(found.items()), ("all", sum(found.values()))):
        print(f"{seconds:8.1f} CPU-seconds  {name}")
