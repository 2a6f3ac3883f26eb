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
from dytag_dist.inference.segments import Segment, SegmentedMemory
from dytag_dist.inference.trained import Frozen
from dytag_dist.training.loader import BatchLoader

SEGMENTS = 8  # in the stream that the run trained on; more take more disk, and shorten a past query's replay


class Replay:
    def __init__(self, frozen: Frozen, advance: Callable[[str, int, int], None]) -> None:
        assert frozen.model.state is not None and frozen.windows is not None
        self.frozen, self.windows, self._advance = frozen, frozen.windows, advance
        self.memory = SegmentedMemory(
            frozen.model.state, frozen.stream, frozen.event_table, frozen.cache.root
        )
        self.bounds = segment_bounds(self.windows, frozen.trained.checkpoint.manifest["counts"]["events"])
        self._stored = 0  # how many of the memory's segments are finished ones
        self._identity = _identity(frozen)
        path = frozen.config.data.path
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
            title = f"{self.frozen.config.run.dir}: node memory, events {events.start:,} to {events.stop:,}"
            key["graph"] = self._first_version_with(events.stop).fingerprint
            arrays = self.frozen.cache.arrays(key, partial(self._build, events), self._bytes(events), title)
            self.memory.segments[self._stored :] = [Segment.of(events.start, arrays)]
            self._keep(self._stored + 1)

    def _keep(self, count: int) -> None:
        del self.memory.segments[count:]
        self._stored, self.memory.window = count, int(self.bounds[count])

    def _segment(self) -> range:
        return range(*self.bounds[self._stored : self._stored + 2].tolist())

    def _build(self, events: range, folder: Path) -> None:
        self._replay(events.stop, shown=True)
        self.memory.segments[-1].save(folder)

    @torch.no_grad()
    def _replay(self, window: int, *, shown: bool = False) -> None:
        frozen, memory = self.frozen, self.memory
        if len(memory.segments) == self._stored:
            memory.begin(self._segment())
        between = self.windows[slice(*self.windows.searchsorted([memory.window, window]))]
        schedule = Schedule(range(memory.window, window), frozen.config.eval.batch_size, between)
        for done, inputs in enumerate(
            BatchLoader(frozen, frozen.stream, frozen.group, None).over(schedule), 1
        ):
            inputs.run(frozen.model, memory)
            if shown:
                self._advance(f"snapshot {self._stored + 1} of {len(self.bounds) - 1}", done, len(schedule))
        memory.open_window(window)

    def _first_version_with(self, events: int) -> Manifest:
        """A snapshot is named after this one, so that it still serves after an append."""
        numbers = range(
            self.frozen.config.data.version or 1, self.frozen.trained.dataset.manifest.version + 1
        )
        return self._manifest(numbers[bisect_left(numbers, events, key=lambda n: self._manifest(n).events)])

    def _bytes(self, events: range) -> int:
        """At most; twice, since a segment is written in one file and then copied to its entry."""
        rows = min(2 * len(events), self.frozen.graph.nodes) * (2 + self.memory.rows.shard.shape[1])
        return 2 * 4 * (rows + len(events) * self.memory.layout.record)


def segment_bounds(windows: np.ndarray, trained_events: int) -> np.ndarray:
    """Window starts, from the first to the last. An append moves none but the last."""
    bounds = [0]
    while bounds[-1] < windows[-1]:
        # They grow with the stream, so that a history many times as long still has few.
        target = bounds[-1] + -(-max(trained_events, bounds[-1]) // SEGMENTS)
        bounds.append(int(windows[min(int(windows.searchsorted(target)), len(windows) - 1)]))
    return np.array(bounds)


def _identity(frozen: Frozen) -> str:
    """All that a replay depends on, but for the events."""
    config, model = frozen.config, frozen.model
    settings = {
        "code": _package_digest(),
        "model": config.model.model_dump(mode="json"),
        "inputs": config.data.model_dump(mode="json", exclude={"path", "version"}),
        "train": [config.train.seed, config.train.batch_size],
        "shape": repr(frozen.shape),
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
