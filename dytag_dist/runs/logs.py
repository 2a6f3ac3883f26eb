"""The record of every step and validation, as JSON Lines and for TensorBoard."""

import json
import math
import struct
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import RunError
from dytag_dist.runs.progress import Progress
from dytag_dist.runs.run_folder import RunFolder

_STEPS_BETWEEN_READS = 10  # reading a loss waits for the device, and for the other workers
_SECONDS_BETWEEN_WRITES = 30

Scalars = list[tuple[int, str, float]]  # step, name, value


class RunLog:
    """Every worker checks the losses, and rank 0 writes them."""

    def __init__(
        self,
        run: RunFolder,
        progress: Progress,
        group: WorkerGroup,
        later: Callable[[Callable[[], None]], None],
    ) -> None:
        self.run, self.progress, self.group = run, progress, group
        self.later = None if group.rank else later
        self.recent_loss = math.nan
        logged = run.steps() if self.later and progress.step else []
        self._lines = [json.dumps(entry) for entry in logged if entry["step"] <= progress.step]
        self._unread: list[tuple[int, int, dict[str, Tensor]]] = []
        self._scalars: Scalars = []
        self._purge_from: int | None = progress.step + 1  # hides what an interrupted attempt logged later
        self._written = (time.monotonic(), len(self._lines))

    def step(self, values: dict[str, Tensor]) -> None:
        """Takes this worker's part of each value. A collective, as is every write."""
        self._unread.append((self.progress.step, self.progress.epoch + 1, values))
        if self.progress.step == 1 or self.progress.step % _STEPS_BETWEEN_READS == 0:
            self._read()
            when, lines = self._written
            # Object stores cannot append, so a long file is rewritten only once it has grown by a share.
            if time.monotonic() - when > _SECONDS_BETWEEN_WRITES and len(self._lines) > 1.02 * lines:
                self.write()

    def validation(self, entry: dict[str, Any]) -> None:
        for part, figures in entry["metrics"].items():
            self._scalars += [
                (entry["step"], f"validation/{part}/{name}", value)
                for name, value in figures.items()
                if name != "events"
            ]
        self.write()

    def write(self) -> None:
        """Raises if any step so far was not finite, which keeps such weights out of checkpoints."""
        self._read()
        if self.later:
            validations = [json.dumps(entry) for entry in self.progress.validations]
            self.later(partial(self._write, list(self._lines), validations, self._scalars, self._purge_from))
        self._scalars, self._purge_from, self._written = [], None, (time.monotonic(), len(self._lines))

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        if not unread:
            return
        parts = torch.stack([torch.stack(list(values.values())) for *_, values in unread])
        rows = self.group.sum(parts).tolist()
        for (step, epoch, names), row in zip(unread, rows, strict=True):
            values = dict(zip(names, row, strict=True))
            if not all(map(math.isfinite, row)):
                raise RunError(
                    f"the loss or its gradient is not finite at step {step} (loss {values['loss']:.3g}); "
                    "lower train.lr, or set train.precision=fp32"
                )
            if self.later:
                self._lines.append(json.dumps({"step": step, "epoch": epoch, **values}))
                self._scalars += [(step, f"train/{name}", value) for name, value in values.items()]
        self.recent_loss = sum(row[0] for row in rows) / len(rows)

    def _write(
        self, steps: list[str], validations: list[str], scalars: Scalars, purge_from: int | None
    ) -> None:
        for file, lines in ((self.run.steps_file, steps), (self.run.validations_file, validations)):
            file.write_bytes("".join(f"{line}\n" for line in lines).encode())
        if scalars:
            name = f"events.out.tfevents.{time.time_ns()}"
            (self.run.tensorboard / name).write_bytes(_event_file(scalars, purge_from))


def _event_file(scalars: Scalars, purge_from: int | None) -> bytes:
    """Made in memory: the library's writer needs a local file, and hangs if its disk is full."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import masked_crc32c

    event = partial(Event, wall_time=time.time())
    events = [event(file_version="brain.Event:2")]
    if purge_from is not None:
        events.append(event(step=purge_from, session_log=SessionLog(status=SessionLog.START)))
    for step, group in groupby(scalars, itemgetter(0)):
        values = [{"tag": name, "simple_value": value} for _, name, value in group]
        events.append(event(step=step, summary={"value": values}))
    records = (each.SerializeToString() for each in events)
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
