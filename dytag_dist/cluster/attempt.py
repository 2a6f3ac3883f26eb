"""One start of the worker group, seen from the driver."""

import logging
import math
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray
from ray import cloudpickle

from dytag_dist.cluster.channel import Channel, Letter, Logged, Outcome, Printed, Progress, Started
from dytag_dist.cluster.resources import WorkerShape
from dytag_dist.cluster.shipping import Surroundings
from dytag_dist.cluster.trainer import WatchedTrainer, beside_driver
from dytag_dist.cluster.worker import Assignment, work
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ClusterError, Preempted

T = TypeVar("T")

POLL_S = 0.2
DRAIN_POLL_S = 2
# After one worker fails, the others may be finishing a write, or sit in a collective for good.
GRACE_S = {"preempted": 60, "refused": 3, "crashed": 3, "lost": 3}
DEATHS = ("WorkerHealthCheckFailedError", "WorkerHealthCheckTimeoutError", "WorkerGroupStartupFailedError")


class GroupLost(Exception):
    """A failure that a restart may mend."""


class RoomTaken(Exception):
    """Another job took the free resources first."""


def attempt(job: Callable[[Any], T], config: ClusterConfig, shape: WorkerShape, control: Control) -> T:
    channel = beside_driver(Channel, max_concurrency=1000 + config.workers).remote()
    assignment = Assignment(
        job=cloudpickle.dumps(job),
        channel=channel,
        surroundings=Surroundings(),
        log_level=logging.getLogger("dytag_dist").getEffectiveLevel(),
        threads=shape.threads,
        gpus=shape.gpus,
        timeout=config.timeout,
    )
    trainer = WatchedTrainer(partial(work, assignment), config, shape)
    watch = _Watch(channel, control, config.workers)
    trainer.start()
    try:
        failure = watch.until_end(trainer)
    finally:
        trainer.abort()
        ray.kill(channel)
        if watch.placement_group:
            ray.util.remove_placement_group(watch.placement_group)
    return _verdict(watch.outcomes, failure, config.workers, control.should_stop())


class _Watch:
    """Passes the workers' letters to the user, and a request to stop to the workers."""

    def __init__(self, channel: Any, control: Control, workers: int) -> None:
        self.outcomes: list[Outcome] = []
        self.placement_group: Any = None
        self._channel, self._control, self._workers = channel, control, workers
        self._nodes: set[str] = set()
        self._deadline = math.inf
        self._next_drain_poll = 0.0
        self._stopping = False

    def until_end(self, trainer: WatchedTrainer) -> BaseException | None:
        while len(self.outcomes) < self._workers and time.monotonic() < self._deadline:
            ended = trainer.has_ended()
            try:
                letters = ray.get(self._channel.collect.remote(POLL_S))
            except ray.exceptions.RayActorError as error:
                return error
            for letter in letters:
                self._read(letter)
            if ended:
                return trainer.failure()
            self._pass_on_stop()
        return None

    def _read(self, letter: Letter) -> None:
        match letter:
            case Progress(message):
                self._control.emit(message)
            case Logged(name, level, text):
                logging.getLogger(name).log(level, "%s", text)
            case Printed(text):
                print(text, end="", flush=True)
            case Started(node_id, placement_group):
                self._nodes.add(node_id)
                self.placement_group = placement_group
            case Outcome(kind=kind):
                self.outcomes.append(letter)
                self._deadline = min(self._deadline, time.monotonic() + GRACE_S.get(kind, math.inf))

    def _pass_on_stop(self) -> None:
        if not self._stopping and (self._control.should_stop() or self._a_node_is_draining()):
            if not self._nodes:
                raise Preempted("stopped before the workers had started")
            self._stopping = True
            self._channel.stop.remote()

    def _a_node_is_draining(self) -> bool:
        """A node drains for a while when Kubernetes or a cloud is about to take it away."""
        if time.monotonic() < self._next_drain_poll:
            return False
        self._next_drain_poll = time.monotonic() + DRAIN_POLL_S
        return not self._nodes.isdisjoint(ray._private.state.state.get_draining_nodes())


def _verdict(outcomes: list[Outcome], failure: BaseException | None, workers: int, stopping: bool) -> Any:
    first: dict[str, Outcome] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.rank):
        first.setdefault(outcome.kind, outcome)
    if first.keys() == {"returned"} and len(outcomes) == workers:
        return cloudpickle.loads(first["returned"].pickled)
    if "refused" in first:
        raise cloudpickle.loads(first["refused"].pickled)
    if failure is not None:
        # Whatever the survivors raised most likely followed from this.
        raise _explained(failure)
    if "crashed" in first:
        raise cloudpickle.loads(first["crashed"].pickled)
    if "preempted" in first and stopping:
        raise cloudpickle.loads(first["preempted"].pickled)
    if "preempted" in first:
        raise GroupLost("a worker or its node was told to stop")
    lost = first["lost"]
    cause = str(cloudpickle.loads(lost.pickled)).strip().splitlines()[0].rpartition("] ")[2]
    raise GroupLost(f"worker {lost.rank} lost touch with the others ({cause[:200]})")


def _explained(failure: BaseException) -> BaseException:
    kind, text = type(failure).__name__, str(failure)
    if kind == "WorkerGroupStartupTimeoutError":
        return RoomTaken()
    if "OutOfMemoryError" in text or "low on memory" in text:
        return GroupLost("a worker was killed because its node ran out of memory")
    if broken_import := re.search(r"(ModuleNotFoundError|ImportError): .*", text):
        return ClusterError(f"a node cannot start a worker: {broken_import[0]}")
    if re.search("node has died|node was terminated", text):
        return GroupLost("a worker's node was lost")
    if isinstance(failure, ray.exceptions.RayActorError) or kind in DEATHS:
        return GroupLost("a worker process died (killed, out of memory, or crashed)")
    return failure
