"""A Ray cluster on this machine that stays on loopback, and ends with the process that asked for it.

A supervisor process owns it, in a session of its own. So Ctrl-C or a signal to the parent's process group
never reaches Ray, and the workers live long enough to checkpoint.
"""

import ctypes
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dytag_dist.cluster.calls import last_line
from dytag_dist.errors import ClusterError

EMBEDDED_FLAG = "DYTAG_EMBEDDED_RAY"
EMBEDDED_SETTINGS = {
    EMBEDDED_FLAG: "1",
    # Ray Train would wait long for a dashboard. With an unknown scheme it gives up before any look-up.
    "RAY_API_SERVER_ADDRESS": "no-dashboard://none",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}
START_TIMEOUT_S = 180
PR_SET_CHILD_SUBREAPER = 36


def is_embedded() -> bool:
    """Whether this process drives an embedded cluster or runs on one."""
    return EMBEDDED_FLAG in os.environ


def loopback_environment() -> dict[str, str]:
    """What a cluster on loopback and its drivers share, including a new token."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite the name, this means loopback on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's 15, any other program on the machine starves the workers.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def local_cluster(environment: Mapping[str, str], module: str = __name__) -> Iterator[str]:
    """Runs `module` as the supervisor, and yields the address that it prints."""
    of_other_clusters = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS")
    on_nodes = {key: value for key, value in os.environ.items() if key not in of_other_clusters} | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),  # noqa: PTH100
        # Ray would start one idle process a core, and gather metrics that nothing reads.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        **environment,
    }
    command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        supervisor = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=on_nodes, start_new_session=True, text=True
        )
        assert supervisor.stdout
        try:
            if not select.select([supervisor.stdout], [], [], START_TIMEOUT_S)[0]:
                raise ClusterError(f"Ray did not start within {START_TIMEOUT_S} s")
            if not (address := supervisor.stdout.readline().strip()):
                log.seek(0)
                raise ClusterError(f"Ray did not start: {last_line(log.read())}")
            yield address
        finally:
            with suppress(subprocess.TimeoutExpired):
                supervisor.communicate(timeout=60)


def supervise(start: Callable[[Path], str]) -> None:
    """Start a cluster in a scratch folder, print its address, and hold it until standard input closes."""
    parent = os.getppid()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        # A scheduler signals every process of a job, but the parent decides when the cluster ends.
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # Orphaned workers become our children, so none is missed.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="dytag-ray-", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        try:
            print(start(Path(folder)), file=answer, flush=True)
            # A forked child of the parent may hold the pipe open after the parent has gone.
            while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
                pass
        finally:
            _kill_descendants()


def _kill_descendants() -> None:
    deadline = time.monotonic() + 20
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    from dytag_dist.cluster.internals import start_node

    supervise(lambda folder: start_node(folder, "head", head=True).gcs_address)
