"""`dytag train` as a real process that freezes at a chosen moment, for a test to do it harm.

A moment is a count of batches or of file operations, so it does not depend on the machine's speed.
"""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dytag_dist import cli
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.models.mpfa import MPFA
from dytag_dist.runs import lease

REPEATS = int(os.environ.get("DYTAG_FAULT_REPEATS", 1))
PATIENCE = 400
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["dytag_dist.api.training", "tensorboardX", "s3fs", "pyarrow.parquet", "pytest", __name__]
)


def wait_until(condition, failure):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, failure()
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """`moment` is ("batches", n), or ("files", n) for operations on a local run folder."""

    def __init__(self, config_file, run, moment=None):
        ours, theirs = _forks.Pipe(duplex=False)  # not a file, since a test may limit the size of those
        self._process = _forks.Process(
            target=_main, args=(config_file, run, moment, dict(os.environ), theirs)
        )
        self._process.start()
        theirs.close()
        self.process, self.output = psutil.Process(self._process.pid), ""
        self._reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reader.start()

    def wait_for(self, condition):
        """Fails if the command ends first."""
        value = wait_until(lambda: condition() or not self._reader.is_alive(), lambda: self.output)
        assert condition(), self.output
        return value

    def frozen(self):
        """Waits for the moment, and returns the training steps made until then."""
        found = self.wait_for(lambda: re.search(r"frozen after (\d+) steps", self.output))
        self.wait_for(lambda: self.process.status() == psutil.STATUS_STOPPED)
        return int(found[1])

    def exit_code(self):
        self._process.join(PATIENCE)
        assert self._process.exitcode is not None, f"the command hangs:\n{self.output}"
        self._reader.join(PATIENCE)
        return self._process.exitcode

    def counts(self):
        """Of the moments in a command that has ended by itself."""
        return {kind: int(count) for count, kind in re.findall(r"saw (\d+) (\w+)", self.output)}

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self._process.join(PATIENCE)

    def _read(self, pipe):
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self.output += chunk.decode(errors="replace")


def _main(config_file, run, moment, environment, pipe):
    import fsspec

    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The old one takes itself for a seekable file.
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    # Only to make an outage cost fewer seconds.
    fsspec.config.conf["s3"] = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    lease.RELEASE_SECONDS = 3 if run.startswith("s3:") else PATIENCE
    counts, advance = {"batches": 0, "files": 0, "steps": 0}, Coordinator.advance

    def count(kind):
        counts[kind] += 1
        if (kind, counts[kind]) == moment:
            os.write(2, f"frozen after {counts['steps']} steps\n".encode())
            signal.raise_signal(signal.SIGSTOP)

    def counting_advance(coordinator, stage, *args, **options):
        counts["steps"] += stage.startswith("epoch")
        count("batches")
        return advance(coordinator, stage, *args, **options)

    def audit(event, args):
        reads = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
        if event not in _FILE_EVENTS or reads or threading.current_thread().name == "lease":
            return
        # `rmtree` names a checkpoint's files without their folder.
        if str(args[0]).startswith(run) or str(args[0]).endswith(".safetensors"):
            count("files")

    Coordinator.advance = counting_advance
    sys.addaudithook(audit)
    code = cli.main(["train", config_file])
    print(*(f"saw {count} {kind}" for kind, count in counts.items()))
    sys.exit(code)


class HaltingMPFA(MPFA):
    """The file $HALT names a rank and a step. There, that Ray worker leaves its pid and waits."""

    steps, order = 0, None

    def forward(self, queries, plan):
        file = Path(os.environ["HALT"])
        if self.training:
            self.steps += 1
            if self.steps == 1 and file.exists():  # only now, so that a later order is for later workers
                self.order = file.read_text()
            if self.order == f"{os.environ['RANK']} {self.steps}":
                file.rename(f"{file}.{os.getpid()}")
                time.sleep(PATIENCE)
        return super().forward(queries, plan)
