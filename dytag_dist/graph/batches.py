"""How a stretch of the stream is cut into windows and batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class EventBatch:
    events: Tensor  # event numbers, ascending
    window: int  # node memory holds the events before this one

    @property
    def filler(self) -> Tensor:
        """One event of this window, for a worker that has none."""
        return self.events[:1] if len(self.events) else torch.tensor([self.window])


def window_starts(time: np.ndarray, size: int) -> np.ndarray:
    """A window closes after the first timestamp that brings it to `size` events."""
    starts = [0]
    while starts[-1] + size <= len(time):
        starts.append(int(time.searchsorted(time[starts[-1] + size - 1], side="right")))
    return np.array(starts)


class Schedule:
    """Batches of `size` events. Given windows, each is cut into near-equal batches; else a batch is one."""

    def __init__(self, events: Tensor | range, size: int, windows: np.ndarray | None = None) -> None:
        self.events = events
        self.windows = windows
        if windows is None:
            edges = np.arange(0, len(events), size)
        elif isinstance(events, range):
            edges = np.clip(windows - events.start, 0, len(events))
        else:
            edges = np.searchsorted(events.numpy(), windows)
        edges = np.union1d(edges, [0, len(events)])
        lengths = np.diff(edges)
        parts = np.maximum(np.round(lengths / size), 1).astype(np.int64)
        self.openings = np.cumsum(parts) - parts  # the first batch of each window
        owner = np.repeat(np.arange(len(parts)), parts)
        part = np.arange(len(owner)) - self.openings[owner]
        self.bounds = np.append(edges[owner] + part * lengths[owner] // parts[owner], len(events))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> EventBatch:
        events = as_tensor(self.events[int(self.bounds[number]) : int(self.bounds[number + 1])])
        first = int(events[0])
        if self.windows is None:
            return EventBatch(events, first)
        return EventBatch(events, int(self.windows[self.windows.searchsorted(first, side="right") - 1]))

    def __iter__(self) -> Iterator[EventBatch]:
        return (self[number] for number in range(len(self)))


def as_tensor(events: Tensor | range) -> Tensor:
    return torch.arange(events.start, events.stop) if isinstance(events, range) else events
