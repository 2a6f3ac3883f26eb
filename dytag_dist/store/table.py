"""A table whose row `i` belongs to rank `i % world.size`."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.store.paging import MappedRows, zeros_on_disk
from dytag_dist.store.world import World

Home = Literal["device", "host", "disk"]


class Route:
    """Brings rows to their owners and back. Making one is a collective; several tables can then use it."""

    def __init__(self, ids: Tensor, world: World) -> None:
        self.world = world
        self.ids = ids  # the ids that reach this owner
        if world.size > 1:
            owners = ids % world.size
            self.order = owners.argsort(stable=True)
            counts = owners.bincount(minlength=world.size)
            ones = [1] * world.size
            self.sent, self.received = counts.tolist(), world.exchange(counts, ones, ones).tolist()
            self.ids = self.to_owners(ids)

    @property
    def slots(self) -> Tensor:
        return self.ids // self.world.size

    def to_owners(self, rows: Tensor) -> Tensor:
        if self.world.size == 1:
            return rows
        return self.world.exchange(rows.index_select(0, self.order.to(rows.device)), self.sent, self.received)

    def from_owners(self, rows: Tensor) -> Tensor:
        if self.world.size == 1:
            return rows
        arrived = self.world.exchange(rows, self.received, self.sent)
        return arrived.index_select(0, self.order.argsort().to(rows.device))


class ShardedTable:
    """Reads and writes are collectives: every worker calls them, with distinct ids or with none."""

    def __init__(self, shard: Tensor, world: World, file: MappedRows | None = None) -> None:
        self.shard = shard  # [this worker's rows, width]
        self.world = world
        self._file = file  # behind a shard on disk

    @classmethod
    def zeros(cls, rows: int, width: int, dtype: str, world: World, home: Home, scratch: Path) -> Self:
        shape = (-(-rows // world.size), width)
        if home == "device":
            return cls(torch.zeros(shape, dtype=getattr(torch, dtype), device=world.device), world)
        if home == "host":
            # Unlike torch's, numpy's zeros take no memory until they are written.
            return cls(torch.from_numpy(np.zeros(shape, dtype)), world)
        file = MappedRows(zeros_on_disk(shape, np.dtype(dtype), scratch))
        return cls(file.tensor, world, file)

    def read(self, route: Route, device: torch.device) -> Tensor:
        return route.from_owners(self._select(route.slots).to(device))

    def write(self, route: Route, rows: Tensor) -> None:
        self.put(route.ids, route.to_owners(rows))

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Writes rows that this worker owns."""
        home = self.shard.device
        self.shard.index_copy_(0, (ids // self.world.size).to(home), rows.to(home))

    def get(self, ids: Tensor) -> Tensor:
        """A host copy of rows that this worker owns."""
        return self._select(ids // self.world.size).cpu()

    def owned(self, start: int, stop: int) -> Tensor:
        """This worker's ids in a range."""
        first = start + (self.world.rank - start) % self.world.size
        return torch.arange(first, max(first, stop), self.world.size)

    def _select(self, slots: Tensor) -> Tensor:
        if self._file is not None:
            return self._file.select(slots)
        return self.shard.index_select(0, slots.to(self.shard.device))
