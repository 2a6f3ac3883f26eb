"""Bringing node memory to any window with the frozen weights. The cache keeps finished segments."""

import hashlib
import json
import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import Manifest
from dytag_dist.graph.batches import Schedule
from dytag_dist.inference.segments import Segment, SegmentedRecords, SegmentedRows
from dytag_dist.inference.trained import LoadedModel
from dytag_dist.sizing.hardware import planning_threads
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.paging import zeros_on_disk
from dytag_dist.store.state import Intake, StateTables
from dytag_dist.training.loader import BatchLoader
from dytag_dist.training.planners import Planners

SEGMENTS = 8  # in the stream that the run trained on; more take more disk, and shorten a past query's replay


class Replay:
    def __init__(self, loaded: LoadedModel, advance: Callable[[str, int, int], None]) -> None:
        layout, features, config = loaded.model.state, loaded.tables.events, loaded.trained.config
        assert layout is not None
        self.loaded, self.config, self._advance = loaded, config, advance
        self.windows = layout.windows(loaded.graph.time, config.train.batch_size)
        self.segments: list[Segment] = []
        intake, group, width = Intake(loaded.stream.index), features.group, layout.row_width(features.width)
        rows = SegmentedRows(
            self.segments, group, width, lambda nodes: intake.last_events(nodes, self.memory.window)
        )
        tables = StateTables(rows, SegmentedRecords(self.segments, group, layout.record))
        self.memory: NodeMemory = NodeMemory(layout, tables, intake, loaded.stream, features)
        self._planners = Planners(planning_threads(config, group.device))
        self.memory.freeze(loaded.model.message_update)
        self.bounds = segment_bounds(self.windows, loaded.trained.checkpoint.manifest["counts"]["events"])
        self._stored = 0  # how many of the memory's segments are finished ones
        self._identity = _identity(loaded)
        path = self.config.data.path
        self._manifest: Callable[[int], Manifest] = cache(lambda number: Dataset.open(path, number).manifest)

    def window_of(self, cuts: np.ndarray) -> np.ndarray:
        """The first event of the window that is open once so many events have happened."""
        return self.windows[self.windows.searchsorted(cuts, side="right") - 1]

    def seek(self, window: int) -> None:
        """Going back replays up to one segment again, so callers go in time order."""
        if window < self.memory.window:
            self._keep(min(self._stored, int(self.bounds.searchsorted(window, side="right")) - 1))
        self.store_until(window)
        if window > self.memory.window:
            self._replay(window)

    def store_until(self, window: int) -> None:
        """Opens the snapshot of each segment that ends by then, and first makes it if it is missing."""
        while self._stored + 1 < len(self.bounds) and self.bounds[self._stored + 1] <= window:
            events = self._segment()
            key = {"kind": "snapshot", "run": self._identity, "events": [events.start, events.stop]}
            title = f"{self.config.run.dir}: node memory, events {events.start:,} to {events.stop:,}"
            key["graph"] = self._first_version_with(events.stop).fingerprint
            arrays = self.loaded.cache.arrays(key, partial(self._build, events), self._bytes(events), title)
            self.segments[self._stored :] = [Segment.of(events.start, **arrays)]
            self._keep(self._stored + 1)

    def _keep(self, count: int) -> None:
        del self.segments[count:]
        self._stored = count
        self.memory.window = int(self.bounds[count])

    def _segment(self) -> range:
        return range(*self.bounds[self._stored : self._stored + 2].tolist())

    def _build(self, events: range, folder: Path) -> None:
        self._replay(events.stop, shown=True)
        self.segments[-1].save(folder)

    @torch.no_grad()
    def _replay(self, window: int, *, shown: bool = False) -> None:
        loaded, memory = self.loaded, self.memory
        if len(self.segments) == self._stored:
            self.segments.append(self._empty_segment(self._segment()))
        between = self.windows[slice(*self.windows.searchsorted([memory.window, window]))]
        schedule = Schedule(range(memory.window, window), self.config.eval.batch_size, between)
        loader = BatchLoader(
            self.config, loaded.model, loaded.tables, loaded.stream, memory.group, planners=self._planners
        )
        for done, inputs in enumerate(loader.over(schedule, memory), 1):
            inputs.run(loaded.model, memory)
            if shown:
                self._advance(f"snapshot {self._stored + 1} of {len(self.bounds) - 1}", done, len(schedule))
        memory.open_window(window)

    def _empty_segment(self, events: range) -> Segment:
        graph, span = self.loaded.graph, slice(events.start, events.stop)
        nodes = np.union1d(graph.src[span], graph.dst[span])
        shapes = (len(nodes), self.memory.rows.shard.shape[1]), (len(events), self.memory.layout.record)
        rows, records = (
            zeros_on_disk(shape, np.dtype("float32"), self.loaded.cache.root) for shape in shapes
        )
        return Segment.of(events.start, nodes, rows, records)

    def _first_version_with(self, events: int) -> Manifest:
        """A snapshot is named after this one, so that it still serves after an append."""
        numbers = range(
            self.config.data.version or 1, self.loaded.trained.history.dataset.manifest.version + 1
        )
        return self._manifest(numbers[bisect_left(numbers, events, key=lambda n: self._manifest(n).events)])

    def _bytes(self, events: range) -> int:
        """At most; twice, since a segment is written in one file and then copied to its entry."""
        rows = min(2 * len(events), self.loaded.graph.nodes) * (2 + self.memory.rows.shard.shape[1])
        return 2 * 4 * (rows + len(events) * self.memory.layout.record)


def segment_bounds(windows: np.ndarray, trained_events: int) -> np.ndarray:
    """Window starts, from the first to the last. An append moves none but the last."""
    bounds = [0]
    while bounds[-1] < windows[-1]:
        # They grow with the stream, so that a history many times as long still has few.
        target = bounds[-1] + -(-max(trained_events, bounds[-1]) // SEGMENTS)
        bounds.append(int(windows[min(int(windows.searchsorted(target)), len(windows) - 1)]))
    return np.array(bounds)


def _identity(loaded: LoadedModel) -> str:
    """All that a replay depends on, but for the events."""
    config, model = loaded.trained.config, loaded.model
    settings = {
        "code": _package_digest(),
        "model": config.model.model_dump(mode="json"),
        "inputs": config.data.model_dump(mode="json", exclude={"path", "version"}),
        "train": [config.train.seed, config.train.batch_size],
        "shape": repr(loaded.trained.checkpoint.shape),
    }
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    digest.update(
        safetensors.torch.save({key: value.cpu().clone() for key, value in model.state_dict().items()})
    )
    for name in sorted({type(part).__module__ for part in model.modules()}):  # users edit their models
        if source := getattr(sys.modules[name], "__file__", None):
            digest.update(Path(source).read_bytes())
    return digest.hexdigest()


@cache
def _package_digest() -> str:
    """Not the installed version: a cluster's nodes run the copy that was shipped to them."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
