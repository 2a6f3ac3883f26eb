"""A grid against its datasets and its folder: what has finished, and what is left to run."""

from dataclasses import dataclass, field
from typing import Any

from dytag_dist.comparing.grid import CONDITION_KEYS, Entry, Grid, about
from dytag_dist.comparing.results import Cell, ComparisonFolder, Results
from dytag_dist.config import Config, with_changes
from dytag_dist.config.base import dotted, matches
from dytag_dist.training.resolving import PLACE_KEYS, differences, has_begun, require_resumable, resolve
from dytag_dist.training.run_folder import RunFolder

MEMORY_FILE = "memory.json"


@dataclass
class Run:
    config: Config  # resolved
    folder: RunFolder
    cells: list[Cell] = field(default_factory=list)  # several, where sweeps meet

    def record(self, metrics: dict[str, Any], period: str) -> None:
        parts = metrics[period].items()
        figures = {f"{part}.{name}": value for part, each in parts for name, value in each.items()}
        curve = [[entry["epoch"], entry["value"]] for entry in self.folder.validations()]
        seconds = (
            metrics["train_seconds"] * metrics["epoch_steps"] / metrics["steps"] if metrics["steps"] else None
        )
        memory_file = self.folder.location / MEMORY_FILE
        memory = memory_file.read_json() if memory_file.exists() else {}
        for cell in self.cells:
            cell.figures, cell.curve, cell.selected_by = figures, curve, self.config.eval.metric
            cell.waived, cell.device = metrics["waived_guarantees"], metrics["device"]
            cell.seconds_per_epoch = seconds
            cell.memory_bytes = memory["bytes"] if memory.get("steps") == metrics["steps"] else None


class Plan:
    """Every slip in any run's config is refused here, before the first one starts."""

    def __init__(self, grid: Grid, folder: ComparisonFolder) -> None:
        self.config, self.folder = grid.config, folder
        entries = grid.entries()
        self._begun = {entry.folder for entry in entries if has_begun(self._run_folder(entry))}
        # A seed or a model that is added later must see the events that the others saw.
        one_each = {entry.dataset: entry for entry in entries if entry.folder in self._begun}
        self._versions = {
            name: self._run_folder(entry).config().data.version for name, entry in one_each.items()
        }
        self.runs: dict[str, Run] = {}
        cells = [self._cell(entry) for entry in entries]
        self.results = Results(
            grid.config.task.name, grid.settings.period, grid.metrics, grid.reference, cells
        )
        self.waiting = [
            run for name, run in self.runs.items() if not (name in self._begun and self._read(run))
        ]

    def _run_folder(self, entry: Entry) -> RunFolder:
        return RunFolder(self.folder.location / entry.folder)

    def _cell(self, entry: Entry) -> Cell:
        if entry.folder not in self.runs:
            self.runs[entry.folder] = Run(self._resolved(entry), self._run_folder(entry))
        run = self.runs[entry.folder]
        conditions = {key: v for key, v in dotted(run.config.model_dump()) if matches(key, CONDITION_KEYS)}
        run.cells.append(Cell(entry.row, entry.dataset, entry.seed, entry.folder, conditions))
        return run.cells[-1]

    def _resolved(self, entry: Entry) -> Config:
        group = self.config.log.name or self.folder.location.name
        changes = {
            "run.dir": self._run_folder(entry).location.url,
            "data.version": entry.config.data.version or self._versions.get(entry.dataset),
            "log.name": f"{group}/{entry.dataset}/{entry.row.label}/seed-{entry.seed}",
        }
        with about(f"{entry.row.label} on {entry.dataset}"):
            config = resolve(with_changes(entry.config, changes))
        self._versions.setdefault(entry.dataset, config.data.version)
        return config

    def _read(self, run: Run) -> bool:
        """Takes its figures, if it has finished with just these settings."""
        folder = run.folder
        require_resumable(run.config, folder)
        metrics = None if differences(folder.config(), run.config, PLACE_KEYS) else folder.metrics()
        if metrics:
            run.record(metrics, self.results.period)
        return bool(metrics)
