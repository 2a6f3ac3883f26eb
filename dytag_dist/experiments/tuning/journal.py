"""Optuna's journal file, at any URL."""

import json
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.storages.journal import BaseJournalBackend, JournalStorage

from dytag_dist.errors import RunError
from dytag_dist.storage import Location

STUDY_NAME = "dytag"


class Journal(BaseJournalBackend):
    """Held in memory. `save` replaces the whole file, since object stores cannot append."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._lines = file.read_bytes().splitlines() if file.exists() else []

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self._lines[log_number_from:]]
        except ValueError:
            raise RunError(f"{self._file} is damaged; restore it, or choose another run.dir") from None

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._lines += [json.dumps(log, separators=(",", ":")).encode() for log in logs]

    def save(self) -> None:
        self._file.write_bytes(b"".join(line + b"\n" for line in self._lines))

    def study(self, pruner: optuna.pruners.BasePruner | None = None) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return optuna.create_study(
            storage=JournalStorage(self),
            sampler=optuna.samplers.RandomSampler(),  # never asked: every point is enqueued
            pruner=pruner,
            study_name=STUDY_NAME,
            direction="maximize",
            load_if_exists=bool(self._lines),
        )
