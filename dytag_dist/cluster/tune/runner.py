"""A trial's process, which runs one job after another.

A one-worker job runs right here. For more workers, this process drives a Ray Train group, and ends that group
itself when the job is abandoned: Tune would leave the workers holding their resources.
"""

import gc
import logging
import os
import queue
import sys
import threading
import traceback
from copy import copy
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

from ray.tune import Trainable

from dytag_dist.cluster.tune.assignment import Assignment, Ending, Report, announced
from dytag_dist.distributed.control import Control
from dytag_dist.errors import DytagError, Preempted, RunError

REPORT_INTERVAL_S = 1.0  # Tune can stop a trial only between two reports
ABANDON_TIMEOUT_S = 600


class Runner(Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        logging.getLogger("dytag_dist").addHandler(handler)
        self._job = _Job(config["assignment"])

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.cleanup()
        self._job = _Job(config["assignment"])
        return True

    def step(self) -> dict[str, Any]:
        if self._job.has_ended:
            raise RuntimeError("the job crashed")  # we are asked again only so that Tune drops this process
        news = self._job.next_news()
        warnings = [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]
        return {"report": Report(news, warnings)}

    def cleanup(self) -> None:
        self._job.abandon()


class _Job(Control):
    """A job on a thread, and its `Control`. It waits at each message until the driver has judged it."""

    def __init__(self, assignment: Assignment) -> None:
        self.has_ended = self._abandoned = False
        self._news: queue.SimpleQueue[dict[str, Any] | Ending] = queue.SimpleQueue()
        self._progress: dict[str, Any] | None = None
        self._go_on = threading.Semaphore(0)
        self._awaits_judgement = False
        self._thread = threading.Thread(target=self._run, args=(assignment,), daemon=True)
        self._thread.start()

    def emit(self, message: dict[str, Any]) -> None:
        self.should_stop()
        if message.get("kind") == "progress":
            self._progress = message
        else:
            self._news.put(message)
            self._go_on.acquire()
            self.should_stop()

    def should_stop(self) -> bool:
        if self._abandoned:
            raise Preempted("abandoned")  # at once: nobody wants a further checkpoint
        return False

    def next_news(self) -> dict[str, Any] | Ending | None:
        if self._awaits_judgement:
            self._awaits_judgement = False
            self._go_on.release()
        try:
            news = self._news.get(timeout=REPORT_INTERVAL_S)
        except queue.Empty:
            return self._progress
        self._awaits_judgement, self.has_ended = True, isinstance(news, Ending)
        return news

    def abandon(self) -> None:
        self._abandoned = True
        self._go_on.release()
        self._thread.join(ABANDON_TIMEOUT_S)
        if self._thread.is_alive():
            os._exit(1)
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            gc.collect()
            sys.modules["torch"].cuda.empty_cache()

    def _run(self, assignment: Assignment) -> None:
        try:
            ending = Ending(self._call(assignment))
        except DytagError as error:
            ending = Ending(error=copy(error))  # without its frames, which hold the model
        except BaseException as error:
            ending = Ending(error=RunError(_describe(error)), crashed=True)
        self._news.put(ending)

    def _call(self, assignment: Assignment) -> Any:
        assignment.surroundings.adopt()
        cluster = assignment.cluster
        if cluster.workers > 1:
            from dytag_dist.cluster.workers import run_on_workers

            return run_on_workers(partial(announced, assignment.job), cluster, self)
        if not cluster.gpus_per_worker:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        from dytag_dist.cluster.process_group import hold_to_gpu_share

        torch.set_num_threads(assignment.threads)
        hold_to_gpu_share(cluster.gpus_per_worker or 0)
        return announced(assignment.job, self)


def _describe(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return f"out of memory: {text}".removesuffix(": ")
    if hasattr(error, "__notes__"):  # it was raised on a worker, so the frames here say nothing
        return f"{type(error).__name__}: {text}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {text} ({Path(frame.filename).name}, line {frame.lineno})"
