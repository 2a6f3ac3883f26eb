"""Node memory held as what each segment of the stream wrote, so that any past state can be read in place."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.store.paging import MappedRows
from dytag_dist.store.state import IndexClock
from dytag_dist.store.table import Route, ShardedTable


@dataclass(frozen=True)
class Segment:
    """Some whole windows."""

    start: int  # its first event
    nodes: Tensor  # sorted: the ends of its events
    rows: MappedRows  # the last that it wrote for each of them
    records: MappedRows  # one for each event

    @classmethod
    def of(cls, start: int, nodes: np.ndarray, rows: np.ndarray, records: np.ndarray) -> Self:
        return cls(start, torch.from_numpy(nodes), MappedRows(rows), MappedRows(records))

    def save(self, folder: Path) -> None:
        arrays = {"nodes": self.nodes, "rows": self.rows.tensor, "records": self.records.tensor}
        for name, values in arrays.items():
            np.save(folder / f"{name}.npy", values.numpy())


class SegmentedTable(ShardedTable):
    """Of one worker. Only the last segment is written, and only it may reach past the open window."""

    def __init__(self, segments: list[Segment], clock: IndexClock, width: int) -> None:
        super().__init__(torch.empty(0, width), clock.group)
        self.segments, self.clock = segments, clock

    def _gather(self, events: Tensor, select: Callable[[Segment, Tensor], Tensor]) -> Tensor:
        """For each event, a row from its segment. `select` gets the positions that a segment serves."""
        rows = self.shard.new_empty(len(events), self.shard.shape[1])
        starts = torch.tensor([segment.start for segment in self.segments], dtype=torch.int64)
        owners = torch.searchsorted(starts, events, right=True) - 1
        for number in owners[owners >= 0].unique().tolist():  # before any segment, callers want no row
            served = (owners == number).nonzero()[:, 0]
            rows.index_copy_(0, served, select(self.segments[number], served))
        return rows


class SegmentedRows(SegmentedTable):
    def read(self, route: Route, device: torch.device) -> Tensor:
        def select(segment: Segment, served: Tensor) -> Tensor:
            return segment.rows.select(torch.searchsorted(segment.nodes, route.ids[served]))

        return self._gather(self.clock.read(route, device)[:, 0] - 1, select).to(device)

    def put(self, ids: Tensor, rows: Tensor) -> None:
        segment = self.segments[-1]
        segment.rows.tensor.index_copy_(0, torch.searchsorted(segment.nodes, ids.contiguous()), rows.cpu())


class SegmentedRecords(SegmentedTable):
    def read(self, route: Route, device: torch.device) -> Tensor:
        def select(segment: Segment, served: Tensor) -> Tensor:
            return segment.records.select(route.ids[served] - segment.start)

        return self._gather(route.ids, select).to(device)

    def put(self, ids: Tensor, rows: Tensor) -> None:
        segment = self.segments[-1]
        segment.records.tensor.index_copy_(0, ids - segment.start, rows.cpu())
