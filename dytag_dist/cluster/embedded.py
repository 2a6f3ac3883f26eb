"""A Ray cluster on this machine that stays on loopback and ends with the process that asked for it."""

import os
import secrets
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from dytag_dist.errors import ClusterError

EMBEDDED_FLAG = "DYTAG_EMBEDDED_RAY"
START_TIMEOUT_S = 180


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
def local_cluster(
    environment: Mapping[str, str], module: str = "dytag_dist.cluster.keeper"
) -> Iterator[Callable[[], str]]:
    """Start a keeper. Yields a function that waits for the address, so the caller can work meanwhile."""
    with tempfile.TemporaryFile() as log:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=_keeper_environment() | dict(environment),
            start_new_session=True,
            text=True,
        )

        def address() -> str:
            assert keeper.stdout
            if not select.select([keeper.stdout], [], [], START_TIMEOUT_S)[0]:
                raise ClusterError(f"Ray did not start within {START_TIMEOUT_S} s")
            if line := keeper.stdout.readline().strip():
                return line
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ClusterError(f"Ray did not start: {cause}")

        try:
            yield address
        finally:
            with suppress(subprocess.TimeoutExpired):
                keeper.communicate(timeout=60)


def _keeper_environment() -> dict[str, str]:
    of_other_clusters = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_API_SERVER_ADDRESS")
    return {key: value for key, value in os.environ.items() if key not in of_other_clusters} | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),  # noqa: PTH100
        # Ray would start one idle process a core, and gather metrics that nothing reads.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
    }
