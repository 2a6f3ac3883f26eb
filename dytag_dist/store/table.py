"""A table whose row `i` belongs to rank `i % world.size`."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.store.paging import MappedRows, zeros_on_disk
from dytag_dist.store.transfers import moved
from dytag_dist.store.world import World

Home = Literal["device", "host", "disk"]


class Route:
    """Brings rows to their owners and back. Several tables can use one. Its ids are on the host."""

    def __init__(self, ids: Tensor, world: World) -> None:
        """A collective. Ids may come as the first column of a matrix, whose other columns travel along."""
        self.world = world
        self.ids = ids  # the ids that reach this owner
        if world.size > 1:
            self._group(ids if ids.dim() == 1 else ids[:, 0])
            self.ids, self.received = world.announce(self._by_owner(ids), self.sent)

    @classmethod
    def of_shares(cls, ids: Tensor, world: World) -> Self:
        """For each worker's share of `ids`, which all of them know, so that nothing need be asked."""
        route = cls.__new__(cls)
        route.world, route.ids = world, ids
        if world.size > 1:
            route._group(ids[world.share(len(ids))])
            shares = (world.share(len(ids), rank) for rank in range(world.size))
            route._keep(ids % world.size == world.rank, [share.stop - share.start for share in shares])
        return route

    def narrowed(self, asked: Tensor, owned: Callable[[Tensor], Tensor]) -> Self:
        """For the ids that the mask `asked` keeps, given that their owners can tell so from the ids."""
        route = copy(self)
        if self.world.size == 1:
            route.ids = self.ids[asked]
        else:
            route._group(self._leaving[asked])
            route._keep(owned(self.ids), self.received)
        return route

    @property
    def slots(self) -> Tensor:
        return self.ids // self.world.size

    def to_owners(self, rows: Tensor) -> Tensor:
        if self.world.size == 1:
            return rows
        return self.world.exchange(self._by_owner(rows), self.sent, self.received)

    def from_owners(self, rows: Tensor) -> Tensor:
        if self.world.size == 1:
            return rows
        arrived = self.world.exchange(rows, self.received, self.sent)
        if self._order is None:
            return arrived
        return arrived.index_select(0, moved(self._order.argsort(), rows.device))

    def _by_owner(self, rows: Tensor) -> Tensor:
        return rows if self._order is None else rows.index_select(0, moved(self._order, rows.device))

    def _group(self, leaving: Tensor) -> None:
        owners = leaving.numpy() % self.world.size
        in_order = (owners[1:] >= owners[:-1]).all()  # then no row need be copied
        self._order = None if in_order else torch.from_numpy(owners.argsort(kind="stable"))
        self._leaving = leaving
        self.sent: list[int] = np.bincount(owners, minlength=self.world.size).tolist()

    def _keep(self, kept: Tensor, from_each: list[int]) -> None:
        self.ids, self.received = self.ids[kept], [int(part.sum()) for part in kept.split(from_each)]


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
        return route.from_owners(moved(self._select(route.slots), device))

    def write(self, route: Route, rows: Tensor) -> None:
        self.put(route.ids, route.to_owners(rows))

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Writes rows that this worker owns."""
        home = self.shard.device
        self.shard.index_copy_(0, moved(ids // self.world.size, home), moved(rows, home))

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
        return self.shard.index_select(0, moved(slots, self.shard.device))
