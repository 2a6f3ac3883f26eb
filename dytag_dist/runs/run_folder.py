"""The files of a run."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dytag_dist.config import Config
from dytag_dist.errors import RunError
from dytag_dist.runs.folders import JobFolder
from dytag_dist.storage import PARTIAL, Location

RECORDS = "records"  # raw records only grow, so checkpoints share their files


class RunFolder(JobFolder):
    kind, format_version = "run", 2

    def __init__(self, url: str | Location) -> None:
        super().__init__(url)
        self.metrics_file = self.location / "metrics.json"
        self.steps_file = self.location / "steps.jsonl"
        self.validations_file = self.location / "validations.jsonl"
        self.checkpoints = self.location / "checkpoints"
        self.tensorboard = self.location / "tensorboard"

    def exists(self) -> bool:
        found = super().exists()
        if not found and self.metrics_file.exists():
            raise RunError(
                f"{self.config_file} is missing from a finished run; restore it, or choose another run.dir"
            )
        return found

    def begin(self, config: Config, fingerprint: str) -> None:
        """From here until the metrics are written, the run counts as unfinished."""
        self.write_marker(fingerprint=fingerprint)
        self.metrics_file.remove()
        self.write_config(config)
        if self.location.is_local:
            self._remove_partial_files()

    def _remove_partial_files(self) -> None:
        """Those of a killed attempt. A step's folder goes as a whole, when checkpoints are pruned."""
        # At the top, the lease and a tracker may be writing just now.
        for folder, age in ((self.location, 60), (self.tensorboard, 0), (self.checkpoints / RECORDS, 0)):
            for file in Path(folder.url).glob(".*.partial"):
                with suppress(FileNotFoundError):
                    if PARTIAL.fullmatch(file.name) and not (
                        age and time.time() - file.stat().st_mtime < age
                    ):
                        (folder / file.name).remove()

    def metrics(self) -> dict[str, Any] | None:
        return self.metrics_file.read_json() if self.metrics_file.exists() else None

    def steps(self) -> list[dict[str, Any]]:
        return _read_lines(self.steps_file)

    def validations(self) -> list[dict[str, Any]]:
        return _read_lines(self.validations_file)


def _read_lines(file: Location) -> list[dict[str, Any]]:
    whole_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in whole_lines]
