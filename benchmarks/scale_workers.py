"""What the workers of `benchmarks.scale` measure. Every function is a collective."""

import gc
import os
import resource
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.training import mid_stream, our_steps, rewound
from dytag_dist.config import Config
from dytag_dist.distributed.control import Control
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import Preempted
from dytag_dist.store.features import FeatureTable
from dytag_dist.training.trainer import Trainer
from dytag_dist.training.worker import train_job

WARM_UP_STEPS = 2
UNSAVED_RECORDS = 1_000_000

Figures = dict[str, Any]
Case = tuple[Callable[[Config, Control], Figures], Config]


def measure(cases: list[Case], control: Control) -> list[Figures]:
    figures = []
    for function, config in cases:
        gc.collect()
        figures.append(function(config, control))
    return figures


def peak(config: Config, _: Control) -> Figures:
    """An ordinary run, with its last checkpoint."""
    measured = train_job(config, Control())["peak_memory_bytes"]
    _clear(config, WorkerGroup.join())
    return {"measured": measured}


def speed(config: Config, _: Control) -> Figures:
    """The second of two equal passes, by when the heap has grown and Ray has settled."""
    trainer = mid_stream(config)
    _timed_steps(trainer)
    return _timed_steps(rewound(trainer))


def steps(config: Config, _: Control) -> Figures:
    """The same steps twice: with the vectors on disk only, and again once they have been read."""
    trainer = mid_stream(config)
    workspace, group = trainer.workspace, trainer.group
    group.gather(None)
    for file in workspace.cache.root.glob("*/vectors.npy"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold = _timed_steps(trainer)
    rewound(trainer)
    warm = _timed_steps(trainer)
    weights = sum(value.nbytes for value in workspace.model.parameters() if value.requires_grad)
    return {"cold": cold, "warm": warm, "gradient_bytes": weights}


def sigterm(config: Config, control: Control) -> Figures:
    """From the signal to a worker until the checkpoint is whole. It leaves the workers stopped."""
    signalled: list[tuple[float, float]] = []

    class Signalling(Control):
        def should_stop(self) -> bool:
            stop = control.should_stop()
            if trainer.progress.step == WARM_UP_STEPS:  # just after asking, which is the worst moment
                signalled.append((time.perf_counter(), time.process_time()))
                if trainer.group.rank == 0:
                    os.kill(os.getpid(), signal.SIGTERM)
            return stop

    trainer = mid_stream(config, Signalling())
    group, memory = trainer.group, trainer.memory
    assert memory is not None
    memory.recorded = range(max(0, memory.window - UNSAVED_RECORDS), memory.window)
    first, last = (1 + event // group.size for event in (memory.recorded.start, memory.recorded.stop))
    memory.records.shard[first:last] = torch.rand(memory.records.shard.shape[1])
    memory.rows.shard[1:] = torch.rand(memory.rows.shard.shape[1])
    records = len(memory.recorded)
    os.sync()
    with suppress(Preempted):
        trainer.fit()
    seconds, cpu = time.perf_counter() - signalled[0][0], time.process_time() - signalled[0][1]
    files = Path(str(config.run.dir)).glob("checkpoints/**/*.safetensors")
    figures = {
        "seconds": max(group.gather(seconds)),
        "cpu_seconds": sum(group.gather(cpu)),
        "bytes": sum(file.stat().st_size for file in files),
        "written_nodes": sum(group.gather(len(memory.written_nodes()))),
        "nodes": trainer.workspace.graph.nodes,
        "records": records,
    }
    _clear(config, group)
    return figures


def _timed_steps(trainer: Trainer) -> Figures:
    group, training = trainer.group, our_steps(trainer)
    counts = {"feature_bytes": 0, "exchanges": 0}
    fetch, exchange = FeatureTable.fetch, WorkerGroup.exchange

    def counted_fetch(table: FeatureTable, rows: torch.Tensor) -> torch.Tensor:
        counts["feature_bytes"] += len(rows) * table.vectors[0].nbytes
        return fetch(table, rows)

    def counted_exchange(*arguments: Any) -> torch.Tensor:
        counts["exchanges"] += 1
        return exchange(*arguments)

    def readings() -> Figures:
        return counts | {
            "seconds": time.perf_counter(),
            "cpu_seconds": time.process_time(),
            "disk_bytes": 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock,
            "sent_bytes": group.traffic.sent,
            "events": trainer.progress.events,
            "steps": trainer.progress.step,
        }

    with (
        patch.object(FeatureTable, "fetch", counted_fetch),
        patch.object(WorkerGroup, "exchange", counted_exchange),
    ):
        sum(islice(training, WARM_UP_STEPS))
        before = readings()
        sum(islice(training, trainer.config.train.max_steps))
        each = group.gather({name: value - before[name] for name, value in readings().items()})
    shared = ("seconds", "events", "steps", "exchanges")
    return {name: (max if name in shared else sum)(one[name] for one in each) for name in before}


def _clear(config: Config, group: WorkerGroup) -> None:
    group.gather(None)
    if group.rank == 0:
        shutil.rmtree(str(config.run.dir), ignore_errors=True)
    gc.collect()
