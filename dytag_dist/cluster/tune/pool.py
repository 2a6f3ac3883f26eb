"""The driver's side. Tune places, reuses and restarts the processes, and keeps nothing that must last."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import ray
from ray import cloudpickle, tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from dytag_dist.cluster.resources import WorkerShape, describe
from dytag_dist.cluster.session import ray_session
from dytag_dist.cluster.shipping import Surroundings
from dytag_dist.cluster.tune.assignment import STARTED, Assignment, Ending, Report
from dytag_dist.cluster.tune.runner import Runner
from dytag_dist.cluster.tune.slots import plan_slots, sharing_the_machine
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import ClusterError, DytagError

logger = logging.getLogger(__name__)
K = TypeVar("K")

FIRST_NOTICE_S = 30
NOTICE_INTERVAL_S = 60
# A CPU for the process that only drives a group could deadlock its workers, but Tune wants some resource.
GROUP_DRIVER_RESOURCES = {"memory": 2**20}
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Jobs(Protocol[K]):
    """Called from one thread. An exception from any method stops all jobs, and is raised again."""

    def next_job(self) -> tuple[K, Callable[[Any], Any]] | None:
        """A key and a job, which takes a `Control`, whenever there is room. None once there are no more."""

    def heard(self, key: K, message: dict[str, Any]) -> bool:
        """What the job emitted. False abandons it, and nothing more is heard of it."""

    def returned(self, key: K, value: Any) -> None: ...

    def failed(self, key: K, error: DytagError) -> None: ...

    def should_stop(self) -> bool:
        """Asked several times a second. True abandons every job, at its last checkpoint."""


def run_in_parallel(
    jobs: Jobs[K], count: int, cluster: ClusterConfig, parallel: int | None = None, gpus: float | None = None
) -> None:
    """Runs up to `count` jobs, each on the workers that `cluster` describes, as many at once as fit.

    A job whose process dies is called again, up to `cluster.max_restarts` times, so it must resume by itself.
    """
    with ray_session(cluster):
        slots, shape = plan_slots(cluster, count, parallel, gpus)
        logger.info(
            "running %d at a time, each on %d × %s", slots, cluster.workers, describe(shape.resources)
        )
        pool, alone = _Pool(jobs, cluster, shape, slots), cluster.workers == 1
        with tempfile.TemporaryDirectory() as scratch, _tune_settings(slots):
            tune.run(
                Runner,
                search_alg=_Searcher(pool),
                scheduler=_Scheduler(pool),
                stop=_Stopper(pool),
                num_samples=count,
                resources_per_trial=tune.PlacementGroupFactory(
                    [shape.resources if alone else GROUP_DRIVER_RESOURCES]
                ),
                reuse_actors=True,
                max_failures=cluster.max_restarts,
                raise_on_failed_trial=False,
                storage_path=scratch,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
    if pool.error:
        raise pool.error


class _Pool:
    """Jobs by Tune's trial id."""

    def __init__(self, jobs: Jobs[Any], cluster: ClusterConfig, shape: WorkerShape, slots: int) -> None:
        self.error: Exception | None = None
        self._jobs, self._cluster, self._shape, self._slots = jobs, cluster, shape, slots
        self._keys: dict[str, Any] = {}
        self._started: set[str] = set()
        self._idle_since = time.monotonic()
        self._next_notice = FIRST_NOTICE_S

    def guarded(self, method: Callable[..., Any], *arguments: Any, otherwise: Any) -> Any:
        """Tune would take our exception for a trial's, and carry on."""
        if self.error is None:
            try:
                return method(*arguments)
            except Exception as error:
                self.error = error
        return otherwise

    def assign(self, trial: str) -> Any:
        if len(self._keys) >= self._slots:
            return None
        if (found := self._jobs.next_job()) is None:
            return Searcher.FINISHED
        self._keys[trial], job = found
        if self._slots > 1:
            job = partial(sharing_the_machine, job, self._shape, self._slots * self._cluster.workers)
        resolved = {
            "cpus_per_worker": self._shape.resources["CPU"],
            "gpus_per_worker": self._shape.gpus or None,
            "device": "cuda" if self._shape.gpus else "cpu",
            "max_wait": sys.maxsize,  # a job may wait for as long as others of ours run
        }
        cluster = self._cluster.model_copy(update=resolved)
        return {
            "assignment": Assignment(cloudpickle.dumps(job), cluster, self._shape.threads, Surroundings())
        }

    def read(self, trial: Any, report: Report) -> bool:
        """Whether Tune is to ask the trial for another report."""
        for warning in report.warnings:
            logger.warning("%s", warning)
        news, name = report.news, trial.trial_id
        if isinstance(news, Ending):
            if news.error:
                self._jobs.failed(self._release(name), news.error)
            else:
                self._jobs.returned(self._release(name), news.value)
            trial.max_failures = 0
            return news.crashed
        if news == STARTED:
            self._started.add(name)
        elif news and not self._jobs.heard(self._keys[name], news):
            self._release(name)
            return False
        return True

    def lose(self, trial: str) -> None:
        if trial in self._keys:
            error = ClusterError("its process died (killed, out of memory, or crashed)")
            self._jobs.failed(self._release(trial), error)

    def restart(self, trial: str) -> None:
        self._started.discard(trial)

    def must_stop(self) -> bool:
        if self._started:
            self._idle_since, self._next_notice = time.monotonic(), FIRST_NOTICE_S
        idle, limit = time.monotonic() - self._idle_since, self._cluster.max_wait
        if idle > max(limit, FIRST_NOTICE_S):
            raise ClusterError(f"no room within cluster.max_wait={limit:g} s for {self._shortage()}")
        if idle > self._next_notice:
            logger.info("No job has started for %.0f s; each needs %s", idle, self._shortage())
            self._next_notice += NOTICE_INTERVAL_S
        return self._jobs.should_stop()

    def _release(self, trial: str) -> Any:
        self._started.discard(trial)
        return self._keys.pop(trial)

    def _shortage(self) -> str:
        needs, free = self._shape.resources, ray.available_resources()
        return (
            f"{self._cluster.workers} × {describe(needs)}; "
            f"free now: {describe({name: free.get(name, 0) for name in needs})}"
        )


class _Searcher(Searcher):
    def __init__(self, pool: _Pool) -> None:
        super().__init__()
        self._pool = pool

    def suggest(self, trial_id: str) -> Any:
        return self._pool.guarded(self._pool.assign, trial_id, otherwise=Searcher.FINISHED)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error:
            self._pool.guarded(self._pool.lose, trial_id, otherwise=None)

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(FIFOScheduler):
    def __init__(self, pool: _Pool) -> None:
        super().__init__()
        self._pool = pool

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        goes_on = self._pool.guarded(self._pool.read, trial, result["report"], otherwise=False)
        return self.CONTINUE if goes_on else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._pool.restart(trial.trial_id)


class _Stopper(tune.Stopper):
    def __init__(self, pool: _Pool) -> None:
        self._pool = pool

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._pool.guarded(self._pool.must_stop, otherwise=True)


@contextmanager
def _tune_settings(slots: int) -> Iterator[None]:
    """Its logs would print pages about a dead trial, and about files that we do not keep."""
    with ExitStack() as undo:
        for name, value in (TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(slots)}).items():
            if name not in os.environ:
                os.environ[name] = value
                undo.callback(os.environ.pop, name)
        for log in map(logging.getLogger, ("ray.tune", "ray.air", "ray.train")):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        yield
