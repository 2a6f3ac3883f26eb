"""The embedded cluster, seen from outside the driver's process."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from dytag_dist.cluster.embedded import EMBEDDED_SETTINGS

USER_MODULE = """
import os, pathlib, time

def job(control):
    import torch, torch.distributed as dist
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        settings = [os.environ[name] for name in ("HF_HOME", "HOME", "LOCAL_WORLD_SIZE")]
        control.emit({"total": total.item(), "threads": torch.get_num_threads(), "settings": settings})
    while not control.should_stop():
        time.sleep(0.05)
    time.sleep(dist.get_rank() / 2)
    pathlib.Path(f"saved-{dist.get_rank()}").touch()
    from dytag_dist.errors import Preempted
    raise Preempted("saved")
"""

TRAINING_DRIVER = """
import json, os, signal, sys
from dytag_dist.cluster.train import run_on_workers
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import Preempted
sys.path.append(os.getcwd())
from user_module import job

class Control:
    stopped = False
    def emit(self, message): print(json.dumps(message), flush=True)
    def should_stop(self): return self.stopped

def on_sigterm(*_): Control.stopped = True
signal.signal(signal.SIGTERM, on_sigterm)
ours = lambda: {key: value for key, value in os.environ.items() if key.startswith(("RAY", "DYTAG", "PYTHON"))}
before = ours()
try:
    run_on_workers(job, ClusterConfig(workers=4, device="cpu"), Control())
except Preempted as error:
    print(error, ours() == before, signal.getsignal(signal.SIGTERM) is on_sigterm)
"""

IDLE_DRIVER = """
import signal, time
from dytag_dist.cluster.session import ray_session
from dytag_dist.config.cluster import ClusterConfig
signal.signal(signal.SIGINT, signal.default_int_handler)
with ray_session(ClusterConfig()):
    import ray
    with ray_session(ClusterConfig()):
        pass
    print(ray.get(ray.remote(lambda: 42).remote()), flush=True)
    time.sleep(300)
"""


@pytest.fixture
def home():
    """Both HOME and TMPDIR. pytest's own folders can be too long a path for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def driver(script, folder, home):
    environment = os.environ | {"HOME": str(home), "TMPDIR": str(home), "HF_HOME": "/models"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process):
    return process.stdout.readline() or pytest.fail(process.stderr.read())


def addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    yield ipaddress.ip_address(end.ip.removeprefix("::ffff:"))


def survivors(processes):
    for process in psutil.wait_procs(processes, timeout=0)[1]:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                yield process


def wait_until_gone(processes):
    for _ in range(300):
        if not (alive := list(survivors(processes))):
            return
        psutil.wait_procs(alive, timeout=0.2)
    pytest.fail(f"left behind: {alive}")


def test_four_workers_stay_on_loopback_and_all_save_after_a_sigterm_to_the_group(tmp_path, home):
    (tmp_path / "user_module.py").write_text(USER_MODULE)
    with driver(TRAINING_DRIVER, tmp_path, home) as process:
        message = json.loads(first_line(process))
        assert message["total"] == 0 + 1 + 2 + 3
        assert 1 <= message["threads"] <= max(1, os.cpu_count() // 4)
        assert message["settings"] == ["/models", str(home), "4"]
        cluster = psutil.Process(process.pid).children(recursive=True)
        in_use = set(addresses([psutil.Process(process.pid), *cluster]))
        assert in_use
        assert all(address.is_loopback for address in in_use)

        os.killpg(process.pid, signal.SIGTERM)
        assert process.communicate(timeout=120) == ("saved True True\n", "")
    assert sorted(path.name for path in tmp_path.glob("saved-*")) == [f"saved-{rank}" for rank in range(4)]
    assert not list(survivors(cluster))
    assert not list(home.iterdir())


def test_clusters_run_side_by_side_and_vanish_with_a_killed_or_interrupted_driver(tmp_path, home):
    with driver(IDLE_DRIVER, tmp_path, home) as killed, driver(IDLE_DRIVER, tmp_path, home) as interrupted:
        assert first_line(killed) == first_line(interrupted) == "42\n"
        clusters = [psutil.Process(process.pid).children(recursive=True) for process in (killed, interrupted)]
        assert len(list(home.iterdir())) == 2

        killed.kill()
        wait_until_gone(clusters[0])
        assert len(list(home.iterdir())) == 1
        assert any("raylet" in process.name() for process in survivors(clusters[1]))

        os.killpg(interrupted.pid, signal.SIGINT)
        assert interrupted.communicate(timeout=120)[1].endswith("KeyboardInterrupt\n")
    assert not list(survivors(clusters[1]))
    assert not list(home.iterdir())


def test_ray_trains_search_for_a_dashboard_looks_up_no_host(monkeypatch):
    from ray.util.state import get_actor

    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", EMBEDDED_SETTINGS["RAY_API_SERVER_ADDRESS"])
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_: pytest.fail(f"it looked up {host}"))
    with pytest.raises(RuntimeError, match="no-dashboard"):
        get_actor("any")
