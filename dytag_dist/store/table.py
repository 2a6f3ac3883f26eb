"""A table whose row `i` belongs to rank `i % world.size`."""

import mmap
import os
import tempfile
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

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

    def __init__(self, shard: Tensor, world: World) -> None:
        self.shard = shard  # [this worker's rows, width]
        self.world = world

    @classmethod
    def zeros(cls, rows: int, width: int, dtype: str, world: World, home: Home, scratch: Path) -> Self:
        shape = (-(-rows // world.size), width)
        if home == "device" and world.device.type != "cpu":
            return cls(torch.zeros(shape, dtype=getattr(torch, dtype), device=world.device), world)
        if home != "disk":
            # Unlike torch's, numpy's zeros take no memory until they are written.
            return cls(torch.from_numpy(np.zeros(shape, dtype)), world)
        with tempfile.TemporaryFile(dir=scratch) as file:
            # Reserved now, because a full disk under a memory map kills the process without a message.
            os.posix_fallocate(file.fileno(), 0, shape[0] * width * np.dtype(dtype).itemsize)
            mapped = mmap.mmap(file.fileno(), 0)
        mapped.madvise(mmap.MADV_RANDOM)
        return cls(torch.from_numpy(np.frombuffer(mapped, dtype).reshape(shape)), world)

    def read(self, route: Route, device: torch.device) -> Tensor:
        rows = self.shard.index_select(0, route.slots.to(self.shard.device))
        return route.from_owners(rows.to(device))

    def write(self, route: Route, rows: Tensor) -> None:
        self.put(route.ids, route.to_owners(rows))

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Writes rows that this worker owns."""
        home = self.shard.device
        self.shard.index_copy_(0, (ids // self.world.size).to(home), rows.to(home))

    def get(self, ids: Tensor) -> Tensor:
        """A host copy of rows that this worker owns."""
        return self.shard.index_select(0, (ids // self.world.size).to(self.shard.device)).cpu()

    def owned(self, start: int, stop: int) -> Tensor:
        """This worker's ids in a range."""
        first = start + (self.world.rank - start) % self.world.size
        return torch.arange(first, max(first, stop), self.world.size)
