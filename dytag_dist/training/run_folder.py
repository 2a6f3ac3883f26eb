"""The files of a run."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dytag_dist.config import Config, load_config, to_yaml
from dytag_dist.errors import RunError
from dytag_dist.storage import PARTIAL, Location

FORMAT_VERSION = 1
_MARKER = "run.json"
RECORDS = "records"  # raw records only grow, so checkpoints share their files


class RunFolder:
    def __init__(self, url: str | Location) -> None:
        self.location = url if isinstance(url, Location) else Location(url)
        self.config_file = self.location / "config.yaml"
        self.metrics_file = self.location / "metrics.json"
        self.steps_file = self.location / "steps.jsonl"
        self.validations_file = self.location / "validations.jsonl"
        self.checkpoints = self.location / "checkpoints"
        self.tensorboard = self.location / "tensorboard"

    def exists(self) -> bool:
        """Refuses a folder where a run would overwrite somebody's files."""
        names = self.location.names()
        if _MARKER not in names:
            ours = [file.name for file in vars(self).values() if file is not self.location]
            if taken := sorted(set(ours) & set(names)):
                raise RunError(f"{self.location} is not a run, but holds {taken[0]}; choose another run.dir")
            return False
        if (self.location / _MARKER).read_json()["format_version"] > FORMAT_VERSION:
            raise RunError(f"{self.location} was written by a newer dytag-dist; upgrade to open it")
        return self.config_file.name in names

    def config(self) -> Config:
        if _MARKER not in self.location.names() or not self.exists():
            raise RunError(f"there is no run at {self.location}")
        return load_config(self.config_file.url)

    def begin(self, config: Config) -> None:
        """From here until the metrics are written, the run counts as unfinished."""
        (self.location / _MARKER).write_json({"format_version": FORMAT_VERSION})
        self.metrics_file.remove()
        self.config_file.write_bytes(to_yaml(config).encode())
        if self.location.is_local:
            self._remove_partial_files()

    def _remove_partial_files(self) -> None:
        """Those of a killed attempt. A step's folder goes as a whole, when checkpoints are pruned."""
        # At the top, the claim and a tracker may be writing just now.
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
