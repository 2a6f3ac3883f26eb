"""What a model keeps between batches, and the tables that hold it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import window_starts
from dytag_dist.graph.index import TemporalIndex
from dytag_dist.store.table import Home, ShardedTable


@dataclass(frozen=True)
class StateLayout:
    window: int | None  # events after which a window closes; None for the training batch size
    memory: int  # floats a node
    message: int  # floats a pending message, beside its event's features
    record: int = 0  # floats an event
    aggregation: Literal["last", "mean", "sum"] = "last"  # a sum has no event features
    # For a sum: the rate at which each equal part of a message fades, until the node's newest is written.
    fading: tuple[float, ...] = (0.0,)

    def row_width(self, event_width: int) -> int:
        # The last message only refers to its event's features; a mean has to hold them.
        return self.memory + self.message + (event_width if self.aggregation == "mean" else 0)

    def windows(self, time: np.ndarray, batch_size: int) -> np.ndarray:
        return window_starts(time, self.window or batch_size)


@dataclass(frozen=True)
class StateHomes:
    nodes: Home
    records: Home
    snapshot: Home
    scratch: Path
    reserved: bool  # whether host pages are taken at once, so that a lack of them shows at the start


@dataclass(frozen=True)
class StateTables:
    rows: ShardedTable  # for each node, its memory and its pending message
    records: ShardedTable  # for each event
    snapshot_folder: Path | None = None  # if the host has no room for a checkpoint's copy of `rows`

    @classmethod
    def zeros(cls, layout: StateLayout, graph: GraphArrays, group: WorkerGroup, homes: StateHomes) -> Self:
        zeros = partial(ShardedTable.zeros, group=group, scratch=homes.scratch)
        rows = zeros(graph.nodes, layout.row_width(graph.widths[1]), home=homes.nodes)
        if homes.reserved and homes.nodes == "host":
            rows.shard.zero_()
        events, home = (graph.events, homes.records) if layout.record else (0, "host")
        records = zeros(events, layout.record, home=home)
        return cls(rows, records, homes.scratch if homes.snapshot == "disk" else None)


@dataclass(frozen=True)
class Intake:
    """The events that a memory takes in. So every worker knows ahead what it will hold at any window."""

    index: TemporalIndex
    start: int = 0  # the first of them
    train_index: TemporalIndex | None = None  # without withheld nodes, if it goes by that until `train_end`
    train_end: int = 0

    def last_events(self, nodes: Tensor, window: int) -> Tensor:
        """For each node, the last one before the window, or -1."""
        events = self.index.latest(nodes, torch.full_like(nodes, window), 1)[:, 0]
        if self.train_index is not None:
            trained = self.train_index.latest(nodes, torch.full_like(nodes, window), 1)[:, 0]
            events = torch.where(events < self.train_end, trained, events)
        return torch.where(events < self.start, -1, events)
