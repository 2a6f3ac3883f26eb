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
from dytag_dist.store.table import Home, Route, ShardedTable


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
    clock: ShardedTable  # for each node, its last event plus one. Planning reads it, so it is on the host
    records: ShardedTable  # for each event
    snapshot_folder: Path | None = None  # if the host has no room for a checkpoint's copy of `rows`

    @classmethod
    def zeros(cls, layout: StateLayout, graph: GraphArrays, group: WorkerGroup, homes: StateHomes) -> Self:
        zeros = partial(ShardedTable.zeros, group=group, scratch=homes.scratch)
        rows = zeros(graph.nodes, layout.row_width(graph.widths[1]), "float32", home=homes.nodes)
        if homes.reserved and homes.nodes == "host":
            rows.shard.zero_()
        events, home = (graph.events, homes.records) if layout.record else (0, "host")
        records = zeros(events, layout.record, "float32", home=home)
        clock = zeros(graph.nodes, 1, "int64", home="host")
        return cls(rows, clock, records, homes.scratch if homes.snapshot == "disk" else None)


class IndexClock(ShardedTable):
    """For one worker that has written every event before `end`: the index knows each node's last."""

    def __init__(self, index: TemporalIndex, group: WorkerGroup, end: int = 0) -> None:
        super().__init__(torch.empty(0, 1), group)
        self.index, self.end = index, end

    def read(self, route: Route, device: torch.device) -> Tensor:
        return self.index.latest(route.ids, torch.full_like(route.ids, self.end), 1) + 1

    def put(self, ids: Tensor, rows: Tensor) -> None:
        self.end = int(rows.max()) if len(rows) else self.end
