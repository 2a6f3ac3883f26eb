"""The process that owns an embedded Ray cluster, and clears it away when its parent ends in any way.

It leads a session of its own, so Ctrl-C or a signal to the parent's process group never reaches Ray,
and the workers live long enough to checkpoint.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

PR_SET_CHILD_SUBREAPER = 36
SOCKET_PATH_LIMIT = 103
OBJECT_STORE_BYTES = 2**30


def keep(start: Callable[[Path], str]) -> None:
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
    folder = Path(tempfile.mkdtemp(prefix="dytag-ray-"))
    try:
        os.environ["RAY_TMPDIR"] = str(folder)
        print(start(folder), file=answer, flush=True)
        # A forked child of the parent may hold the pipe open after the parent has gone.
        while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def start_node(folder: Path, name: str, *, head: bool, **params: Any) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class LocalNode(Node):
        def start_api_server(self, **options: Any) -> None:
            # Ray starts this server even without a dashboard, to probe cloud metadata addresses.
            self._webui_url = None

    if len(bytes(folder / f"{name}.raylet")) > SOCKET_PATH_LIMIT:
        raise OSError(f"{folder.parent} is too long a path for Ray's sockets; set TMPDIR to a shorter one")
    defaults = {
        "temp_dir": str(folder),
        "raylet_socket_name": str(folder / f"{name}.raylet"),
        "plasma_store_socket_name": str(folder / f"{name}.plasma"),
        "object_store_memory": min(OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "dashboard_agent_listen_port": 0,
    }
    return LocalNode(RayParams(**defaults | params), head=head, shutdown_at_exit=False, spawn_reaper=True)


def _kill_descendants() -> None:
    deadline = time.monotonic() + 20
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    keep(lambda folder: start_node(folder, "head", head=True).gcs_address)
