"""A comparison in progress. The runs' own folders are its only lasting state."""

import gc
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import psutil
import torch

from dytag_dist.config import Config
from dytag_dist.distributed.control import Control
from dytag_dist.errors import DytagError, Preempted, RunError
from dytag_dist.experiments.comparing.plan import MEMORY_FILE, ComparisonPlan, PlannedRun
from dytag_dist.experiments.comparing.results import Results
from dytag_dist.experiments.tracking import tracked_run
from dytag_dist.runs.lease import Lease
from dytag_dist.sizing.hardware import release_freed_memory
from dytag_dist.sizing.peak import private_bytes
from dytag_dist.training.worker import train_job

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 30


class Comparison:
    """The jobs of a cluster's pool, keyed by their place in the queue."""

    def __init__(
        self, plan: ComparisonPlan, held: Lease, control: Control, save: Callable[[Results], None]
    ) -> None:
        self.plan, self._held, self._control, self._save = plan, held, control, save
        self.waiting = deque(range(len(plan.waiting)))
        self._trackers: dict[int, ExitStack] = {}
        self._ended, self._saved = len(plan.runs) - len(plan.waiting), time.monotonic()

    def prepare(self, encode: Callable[[Config], Any]) -> None:
        """Encodes each dataset's text. If that fails, so do only the runs that need it."""
        errors: dict[Any, DytagError | None] = {}
        for key in list(self.waiting):
            config = self.plan.waiting[key].config
            if config.data not in errors and not self.should_stop():
                errors[config.data] = _attempt(partial(encode, config))[1]
            if error := errors.get(config.data):
                self.waiting.remove(key)
                self.failed(key, error)

    def run_here(self) -> None:
        """One after another, in this process."""
        while not self.should_stop() and (found := self.next_job()):
            key, job = found
            value, error = _attempt(partial(job, self._control))
            if error:
                self.failed(key, error)
            else:
                self.returned(key, value)

    def next_job(self) -> tuple[int, Callable[[Control], Any]] | None:
        if not self.waiting:
            return None
        run = self.plan.waiting[key := self.waiting.popleft()]
        self._trackers[key] = ExitStack()
        self._trackers[key].enter_context(tracked_run(run.config, run.folder))
        return key, partial(measured_job, run.config, self._held)

    def settings_of(self, key: int) -> dict[str, Any]:
        cell = self.plan.waiting[key].cells[0]
        return {"variant": cell.row.label, "dataset": cell.dataset, "seed": cell.seed}

    def heard(self, key: int, message: dict[str, Any]) -> bool:
        return True

    def returned(self, key: int, value: tuple[dict[str, Any], int | None]) -> None:
        run, results, (metrics, memory) = self.plan.waiting[key], self.plan.results, value
        (run.folder.location / MEMORY_FILE).write_json({"steps": metrics["steps"], "bytes": memory})
        run.record(metrics, results.period)
        self._trackers.pop(key).close()
        figure = run.cells[0].figure(results.metrics[0])
        self._end(run, logging.INFO, "finished" if figure is None else f"{results.metrics[0]} {figure:.4f}")

    def failed(self, key: int, error: DytagError) -> None:
        self._held.require()
        run, reason = self.plan.waiting[key], " ".join(str(error).split())
        for cell in run.cells:
            cell.error = reason
        self._trackers.pop(key, ExitStack()).__exit__(type(error), error, None)
        self._end(run, logging.WARNING, f"failed: {reason}")

    def should_stop(self) -> bool:
        return self._control.should_stop()

    def close(self) -> None:
        while self._trackers:
            self._trackers.popitem()[1].__exit__(Preempted, Preempted("stopped"), None)
        self._save(self.plan.results)

    def _end(self, run: PlannedRun, level: int, outcome: str) -> None:
        self._ended += 1
        logger.log(level, "[%d/%d] %s: %s", self._ended, len(self.plan.runs), run.cells[0].label, outcome)
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self._save(self.plan.results)
            self._saved = time.monotonic()


def measured_job(config: Config, held: Lease, control: Control) -> tuple[dict[str, Any], int | None]:
    """The run's metrics, and the most memory that it added to a process which may have run others before."""
    _load_libraries()
    gc.collect()
    release_freed_memory()
    idle = private_bytes(psutil.Process())
    metrics = train_job(config, control, held)
    if metrics["resumed_from_step"] == metrics["steps"]:  # it trained in an earlier attempt
        return metrics, None
    return metrics, max(0, metrics["peak_memory_bytes"] - (idle if metrics["device"] == "cpu" else 0))


@cache
def _load_libraries() -> None:
    """One tiny step. What torch loads on first use would otherwise count against a process's first run."""
    weight = torch.ones(256, 256, requires_grad=True)
    (weight @ weight).sum().backward()
    torch.optim.Adam([weight]).step()


def _attempt(work: Callable[[], Any]) -> tuple[Any, DytagError | None]:
    """The error is a new one, since the frames of the old hold a model."""
    try:
        return work(), None
    except Preempted:
        raise
    except DytagError as error:
        return None, RunError(str(error))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:300]
        return None, RunError(f"{type(error).__name__}: {first_line}".removesuffix(": "))
