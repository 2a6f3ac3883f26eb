"""The life of one Ray Train worker: set up, join the process group, run the job, report how it ended."""

import io
import logging
import os
import re
import signal
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from dytag_dist.cluster.channel import Logged, Outcome, Printed, Progress, Started
from dytag_dist.cluster.shipping import Surroundings
from dytag_dist.errors import DytagError, Preempted

# What gloo and NCCL say when a peer has died or hangs; both raise plain RuntimeErrors.
LOST_PEER = re.compile(
    r"gloo.*(closed by peer|reset by peer|broken pipe|read error|timed out|connection refused|closed)"
    r"|nccl.*(remote process exited|communicator was aborted|timed? ?out)",
    re.IGNORECASE | re.DOTALL,
)

_got_sigterm = False


@dataclass(frozen=True)
class Assignment:
    """The job stays pickled until the worker can import what the driver can."""

    job: bytes
    channel: Any
    surroundings: Surroundings
    log_level: int
    threads: int
    gpus: float
    timeout: float


class WorkerControl:
    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._stop = channel.stopped.remote().future()
        self._others_told = False

    def emit(self, message: dict[str, Any]) -> None:
        self._channel.post.remote(Progress(message))

    def should_stop(self) -> bool:
        if _got_sigterm and not self._others_told:
            self._others_told = True
            self._channel.stop.remote()
        return _got_sigterm or self._stop.done()


def catch_sigterm() -> None:
    """Must run in the worker's main thread, which the job does not."""

    def note(*_: object) -> None:
        global _got_sigterm
        _got_sigterm = True

    signal.signal(signal.SIGTERM, note)


def work(assignment: Assignment) -> None:
    rank, channel = ray.train.get_context().get_world_rank(), assignment.channel
    channel.post.remote(
        Started(ray.get_runtime_context().get_node_id(), ray.util.get_current_placement_group())
    )
    try:
        control = WorkerControl(channel)
        _prepare(assignment, rank)
        with redirect_stdout(_ForwardedOutput(channel)):
            value = cloudpickle.loads(assignment.job)(control)
        outcome = Outcome(rank, "returned", cloudpickle.dumps(value if rank == 0 else None))
    except (Exception, SystemExit) as error:
        outcome = _failure(error, rank)
    ray.get(channel.post.remote(outcome))


def _prepare(assignment: Assignment, rank: int) -> None:
    if not assignment.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assignment.surroundings.adopt()
    logger = logging.getLogger("dytag_dist")
    logger.setLevel(assignment.log_level if rank == 0 else max(assignment.log_level, logging.WARNING))
    logger.addHandler(_ForwardedLog(assignment.channel))
    os.environ["OMP_NUM_THREADS"] = str(assignment.threads)

    from dytag_dist.cluster.process_group import join_process_group

    join_process_group(assignment.threads, assignment.gpus, assignment.timeout)


def _failure(error: BaseException, rank: int) -> Outcome:
    if isinstance(error, DytagError):
        return Outcome(rank, "preempted" if isinstance(error, Preempted) else "refused", _portable(error))
    lost = _means_lost_peer(error)
    error.add_note(f"On worker {rank}:\n{''.join(traceback.format_exception(error))}")
    return Outcome(rank, "lost" if lost else "crashed", _portable(error))


def _means_lost_peer(error: BaseException) -> bool:
    # By name, since torch may be what failed to import.
    if type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        return True
    return isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error)))


def _portable(error: BaseException) -> bytes:
    try:
        pickled = cloudpickle.dumps(error)
        cloudpickle.loads(pickled)
    except Exception:
        stand_in = DytagError(str(error)) if isinstance(error, DytagError) else RuntimeError(repr(error))
        stand_in.__notes__ = getattr(error, "__notes__", [])
        pickled = cloudpickle.dumps(stand_in)
    return bytes(pickled)


class _ForwardedLog(logging.Handler):
    def __init__(self, channel: Any) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.post.remote(Logged(record.name, record.levelno, self.format(record)))


class _ForwardedOutput(io.TextIOWrapper):
    """Standard output that reaches the driver in whole lines."""

    def __init__(self, channel: Any) -> None:
        class Sink(io.RawIOBase):
            def writable(self) -> bool:
                return True

            def write(self, content: Any) -> int:
                channel.post.remote(Printed(bytes(content).decode(errors="replace")))
                return len(content)

        super().__init__(io.BufferedWriter(Sink()), encoding="utf-8", line_buffering=True)
