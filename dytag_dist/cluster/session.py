"""A connection to Ray: the user's cluster, or an embedded one."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dytag_dist.cluster.embedded import EMBEDDED_FLAG, local_cluster, loopback_environment
from dytag_dist.cluster.shipping import stage_code
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import ClusterError

CONNECT_TIMEOUT_S = 5
HTTP2_PREFACE, HTTP2_SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
TOKEN_ADVICE = "set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's token"


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def on_users_cluster(config: ClusterConfig) -> bool:
    """This process is then on a head node, which is no place for the work itself."""
    return config.address is not None or in_ray_job()


@contextmanager
def ray_session(config: ClusterConfig, preload: str = "ray") -> Iterator[None]:
    """Ray is initialised inside the block. A nested block shares the outer one's cluster.

    The module `preload` is imported while an embedded cluster starts.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with _restored_environment(), ExitStack() as stack:
        if in_ray_job():
            stack.enter_context(_connected(os.environ.get("RAY_ADDRESS", "auto")))
        elif config.address:
            _check_reachable(config.address)
            with tempfile.TemporaryDirectory(prefix="dytag-code-") as code:
                stage_code(Path(code))
                stack.enter_context(_connected(config.address, runtime_env={"working_dir": code}))
        else:
            environment = loopback_environment() | {EMBEDDED_FLAG: "1"}
            address = stack.enter_context(local_cluster(environment))
            import_module(preload)
            os.environ.update(environment)
            stack.enter_context(_connected(address()))
        yield


def reload_token() -> None:
    """Ray reads its authentication settings once, and they differ from cluster to cluster."""
    core = import_module("ray._raylet")
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


def _check_reachable(address: str) -> None:
    if address == "auto":
        return
    if "://" in address:
        raise ClusterError(
            "cluster.address takes `auto` or the head's HOST:PORT, on a node of the cluster; "
            "from elsewhere, use `dytag submit --address http://HOST:8265`"
        )
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("expected HOST:PORT")
        with socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S) as connection:
            if not _speaks_grpc(connection):
                raise ValueError("something else listens there; the head's usual port is 6379")
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot reach a Ray cluster at {address}: {error}") from None


def _speaks_grpc(connection: socket.socket) -> bool:
    """Ray itself would try the wrong port, such as the dashboard's, for most of a minute."""
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return True
    connection.settimeout(2 * CONNECT_TIMEOUT_S)
    connection.sendall(HTTP2_PREFACE)
    return connection.recv(4, socket.MSG_WAITALL)[3:] == HTTP2_SETTINGS_FRAME


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray
    from ray._private import ray_constants, worker

    reload_token()
    with ExitStack() as stack:
        if address.startswith(("127.0.0.1:", "localhost:")):
            # Ray would swap this for the machine's outward address.
            stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Ray prints pages about a dead worker even with logging off; we report it in a line.
        stack.enter_context(_replaced(worker, "print_to_stdstream", lambda *_, **__: None))
        stack.callback(ray.shutdown)
        _initialise(address, options)
        yield


def _initialise(address: str, options: Mapping[str, Any]) -> None:
    import ray
    from ray._private import ray_constants, services, utils

    if not services.find_node_ids():
        raise ClusterError(f"this machine runs no node of the Ray cluster at {address}; use `dytag submit`")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with (
            _replaced(utils, "set_sigterm_handler", lambda _: None),
            _replaced(ray_constants, "NUM_REDIS_GET_RETRIES", 1),
        ):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        raise ClusterError(f"the Ray cluster at {address} refused us; {TOKEN_ADVICE}") from None
    except (ConnectionError, RuntimeError) as error:
        cause = " ".join(str(error.__cause__ or error).partition("Traceback")[0].split())
        raise ClusterError(f"cannot join the Ray cluster at {address}: {cause}") from None
    finally:
        # Ray's C++ core takes the signal too.
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


@contextmanager
def _restored_environment() -> Iterator[None]:
    """Undo what we and Ray set for the session, and nothing that the caller set inside it."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for key in {*before, *os.environ}:
            if not key.startswith(("RAY_", "PYTHONBREAKPOINT", EMBEDDED_FLAG)):
                continue
            if key in before:
                os.environ[key] = before[key]
            else:
                del os.environ[key]
        if "ray" in sys.modules:
            reload_token()


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
