"""A grid against its datasets and its folder: what has finished, and what is left to run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from dytag_dist.config import Config, with_changes
from dytag_dist.config.base import dotted, matches
from dytag_dist.experiments.comparing.grid import CONDITION_KEYS, Entry, Grid, about
from dytag_dist.experiments.comparing.results import Cell, ComparisonFolder, Results
from dytag_dist.runs.resolving import ResolvedRun, name_unread_settings, resolve
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.runs.stored import StoredRun, mention_newer_data, with_stored_choices

MEMORY_FILE = "memory.json"


@dataclass
class PlannedRun:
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


class ComparisonPlan:
    """Every slip in any run's config is refused here, before the first one starts."""

    def __init__(self, grid: Grid, folder: ComparisonFolder) -> None:
        self.config, self.folder = grid.config, folder
        entries = grid.entries()
        # A seed or a model that is added later must see the events and the vectors that the others saw.
        self._versions: dict[str, int | None] = {}
        self._begun: dict[str, list[tuple[Entry, Config]]] = defaultdict(list)  # by dataset
        for entry in entries:
            if stored := StoredRun.read(self._run_folder(entry)):
                self._begun[entry.dataset].append((entry, stored.config))
                self._versions[entry.dataset] = stored.config.data.version
        self.runs: dict[str, PlannedRun] = {}
        resolved: dict[str, ResolvedRun] = {}
        for entry in entries:
            if entry.folder not in resolved:
                run = resolved[entry.folder] = self._resolved(entry)
                self.runs[entry.folder] = PlannedRun(run.config, run.folder)
        cells = [self._cell(entry) for entry in entries]
        self.results = Results(
            grid.config.task.name, grid.settings.period, grid.metrics, grid.reference, cells
        )
        self.waiting: list[PlannedRun] = []
        for name, run in resolved.items():
            if metrics := run.result():
                self.runs[name].record(metrics, self.results.period)
            else:
                self.waiting.append(self.runs[name])
        name_unread_settings((run.config for run in resolved.values()), grid.settings.swept)
        for dataset in {
            run.config.data.path: run.dataset for run in resolved.values() if run.stored
        }.values():
            mention_newer_data(folder.location, dataset)

    def _run_folder(self, entry: Entry) -> RunFolder:
        return RunFolder(self.folder.location / entry.folder)

    def _cell(self, entry: Entry) -> Cell:
        run = self.runs[entry.folder]
        conditions = {key: v for key, v in dotted(run.config.model_dump()) if matches(key, CONDITION_KEYS)}
        run.cells.append(Cell(entry.row, entry.dataset, entry.seed, entry.folder, conditions))
        return run.cells[-1]

    def _resolved(self, entry: Entry) -> ResolvedRun:
        group, config = self.config.log.name or self.folder.location.name, entry.config
        begun = [
            (other, stored)
            for other, stored in self._begun[entry.dataset]
            if other.config.data == config.data
        ]
        if begun:
            other, stored = max(begun, key=lambda each: each[0].row == entry.row)
            config = with_stored_choices(config, stored, "*" if other.row == entry.row else "data.*")
        changes = {
            "run.dir": self._run_folder(entry).location.url,
            "data.version": config.data.version or self._versions.get(entry.dataset),
            "log.name": f"{group}/{entry.dataset}/{entry.row.label}/seed-{entry.seed}",
        }
        with about(f"{entry.row.label} on {entry.dataset}"):
            run = resolve(with_changes(config, changes))
        self._versions.setdefault(entry.dataset, run.config.data.version)
        return replace(run, folder=self._run_folder(entry))
