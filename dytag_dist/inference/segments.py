"""Node memory held as what each segment of the stream wrote, so that any past state can be read in place."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.graph.stream import Stream
from dytag_dist.store.features import FeatureTable
from dytag_dist.store.memory import NodeMemory, StateHomes, StateLayout
from dytag_dist.store.paging import MappedRows, zeros_on_disk
from dytag_dist.store.table import Route, ShardedTable


@dataclass(frozen=True)
class Segment:
    """Some whole windows."""

    start: int  # its first event
    nodes: Tensor  # sorted: the ends of its events
    rows: MappedRows  # the last that it wrote for each of them
    records: MappedRows  # one for each event

    @classmethod
    def of(cls, start: int, arrays: dict[str, np.ndarray]) -> Self:
        rows, records = MappedRows(arrays["rows"]), MappedRows(arrays["records"])
        return cls(start, torch.from_numpy(arrays["nodes"]), rows, records)

    def save(self, folder: Path) -> None:
        for name, values in (
            ("nodes", self.nodes),
            ("rows", self.rows.tensor),
            ("records", self.records.tensor),
        ):
            np.save(folder / f"{name}.npy", values.numpy())


class SegmentedMemory(NodeMemory):
    """Of one worker. Only the last segment is written, and only it may reach past the open window."""

    def __init__(self, layout: StateLayout, stream: Stream, features: FeatureTable, scratch: Path) -> None:
        no_events, homes = replace(stream, src=stream.src[:0]), StateHomes("host", "host", scratch)
        super().__init__(layout, 0, no_events, features, features.group, homes)
        self.stream = stream
        self.segments: list[Segment] = []
        self.clock, self.rows = _Clock(self, self.clock), _Rows(self, self.rows)
        self.records = _Records(self, self.records)

    def begin(self, events: range) -> None:
        """Adds an empty segment, for these events to write."""
        span, scratch = slice(events.start, events.stop), self.homes.scratch
        nodes = torch.cat([self.stream.src[span], self.stream.dst[span]]).unique()
        shapes = {
            "rows": (len(nodes), self.rows.shard.shape[1]),
            "records": (len(events), self.layout.record),
        }
        arrays = {name: zeros_on_disk(shape, np.dtype("float32"), scratch) for name, shape in shapes.items()}
        self.segments.append(Segment.of(events.start, {"nodes": nodes.numpy(), **arrays}))

    def last_events(self, nodes: Tensor) -> Tensor:
        """Every event writes both its ends, so the index knows which wrote a node last; -1 if none has."""
        return self.stream.index.latest(nodes, torch.full_like(nodes, self.window), 1)[:, 0]


class _Table(ShardedTable):
    def __init__(self, memory: SegmentedMemory, empty: ShardedTable) -> None:
        super().__init__(empty.shard, empty.group)
        self.memory = weakref.proxy(memory)  # a cycle would keep the segments' files open

    def _gather(self, events: Tensor, select: Callable[[Segment, Tensor], Tensor]) -> Tensor:
        """For each event, a row from its segment. `select` gets the positions that a segment serves."""
        segments, rows = self.memory.segments, self.shard.new_empty(len(events), self.shard.shape[1])
        starts = torch.tensor([segment.start for segment in segments], dtype=torch.int64)
        owners = torch.searchsorted(starts, events, right=True) - 1
        for number in owners[owners >= 0].unique().tolist():  # before any segment, callers want no row
            served = (owners == number).nonzero()[:, 0]
            rows.index_copy_(0, served, select(segments[number], served))
        return rows


class _Clock(_Table):
    def read(self, route: Route, device: torch.device) -> Tensor:
        return self.memory.last_events(route.ids)[:, None] + 1

    def put(self, ids: Tensor, rows: Tensor) -> None:
        pass


class _Rows(_Table):
    def read(self, route: Route, device: torch.device) -> Tensor:
        def select(segment: Segment, served: Tensor) -> Tensor:
            return segment.rows.select(torch.searchsorted(segment.nodes, route.ids[served]))

        return self._gather(self.memory.last_events(route.ids), select).to(device)

    def put(self, ids: Tensor, rows: Tensor) -> None:
        segment = self.memory.segments[-1]
        segment.rows.tensor.index_copy_(0, torch.searchsorted(segment.nodes, ids.contiguous()), rows.cpu())


class _Records(_Table):
    def read(self, route: Route, device: torch.device) -> Tensor:
        def select(segment: Segment, served: Tensor) -> Tensor:
            return segment.records.select(route.ids[served] - segment.start)

        return self._gather(route.ids, select).to(device)

    def put(self, ids: Tensor, rows: Tensor) -> None:
        segment = self.memory.segments[-1]
        segment.records.tensor.index_copy_(0, ids - segment.start, rows.cpu())
