"""A table whose row `i` belongs to rank `i % group.size`."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.store.paging import MappedRows, zeros_on_disk
from dytag_dist.store.transfers import moved

Home = Literal["device", "host", "disk"]


class Route:
    """Brings rows to their owners and back. Several tables can use one. Its ids are on the host."""

    def __init__(self, ids: Tensor, group: WorkerGroup) -> None:
        """A collective. Ids may come as the first column of a matrix, whose other columns travel along."""
        self.group = group
        self.ids = ids  # the ids that reach this owner
        if group.size > 1:
            self._group(ids if ids.dim() == 1 else ids[:, 0])
            self.ids, self.received = group.announce(self._by_owner(ids), self.sent)

    @classmethod
    def of_shares(cls, ids: Tensor, group: WorkerGroup) -> Self:
        """For each worker's share of `ids`, which all of them know, so that nothing need be asked."""
        route = cls.__new__(cls)
        route.group, route.ids = group, ids
        if group.size > 1:
            route._group(ids[group.share(len(ids))])
            shares = (group.share(len(ids), rank) for rank in range(group.size))
            route._keep(ids % group.size == group.rank, [share.stop - share.start for share in shares])
        return route

    def narrowed(self, asked: Tensor, owned: Callable[[Tensor], Tensor]) -> Self:
        """For the ids that the mask `asked` keeps, given that their owners can tell so from the ids."""
        route = copy(self)
        if self.group.size == 1:
            route.ids = self.ids[asked]
        else:
            route._group(self._leaving[asked])
            route._keep(owned(self.ids), self.received)
        return route

    @property
    def slots(self) -> Tensor:
        return self.ids // self.group.size

    def to_owners(self, rows: Tensor) -> Tensor:
        if self.group.size == 1:
            return rows
        return self.group.exchange(self._by_owner(rows), self.sent, self.received)

    def from_owners(self, rows: Tensor) -> Tensor:
        if self.group.size == 1:
            return rows
        arrived = self.group.exchange(rows, self.received, self.sent)
        if self._order is None:
            return arrived
        return arrived.index_select(0, moved(self._order.argsort(), rows.device))

    def _by_owner(self, rows: Tensor) -> Tensor:
        return rows if self._order is None else rows.index_select(0, moved(self._order, rows.device))

    def _group(self, leaving: Tensor) -> None:
        owners = leaving.numpy() % self.group.size
        in_order = (owners[1:] >= owners[:-1]).all()  # then no row need be copied
        self._order = None if in_order else torch.from_numpy(owners.argsort(kind="stable"))
        self._leaving = leaving
        self.sent: list[int] = np.bincount(owners, minlength=self.group.size).tolist()

    def _keep(self, kept: Tensor, from_each: list[int]) -> None:
        self.ids, self.received = self.ids[kept], [int(part.sum()) for part in kept.split(from_each)]


class ShardedTable:
    """Reads and writes are collectives: every worker calls them, with distinct ids or with none."""

    def __init__(self, shard: Tensor, group: WorkerGroup, file: MappedRows | None = None) -> None:
        self.shard = shard  # [this worker's rows, width]
        self.group = group
        self._file = file  # behind a shard on disk

    @classmethod
    def zeros(cls, rows: int, width: int, dtype: str, group: WorkerGroup, home: Home, scratch: Path) -> Self:
        shape = (-(-rows // group.size), width)
        if home == "device":
            return cls(torch.zeros(shape, dtype=getattr(torch, dtype), device=group.device), group)
        if home == "host":
            # Unlike torch's, numpy's zeros take no memory until they are written.
            return cls(torch.from_numpy(np.zeros(shape, dtype)), group)
        file = MappedRows(zeros_on_disk(shape, np.dtype(dtype), scratch))
        return cls(file.tensor, group, file)

    def read(self, route: Route, device: torch.device) -> Tensor:
        return route.from_owners(moved(self._select(route.slots), device))

    def write(self, route: Route, rows: Tensor) -> None:
        self.put(route.ids, route.to_owners(rows))

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Writes rows that this worker owns."""
        home = self.shard.device
        self.shard.index_copy_(0, moved(ids // self.group.size, home), moved(rows, home))

    def get(self, ids: Tensor) -> Tensor:
        """A host copy of rows that this worker owns."""
        return self._select(ids // self.group.size).cpu()

    def keep_columns(self, width: int) -> None:
        """Later reads and writes are of the first `width` columns."""
        self.shard = self.shard[:, :width]

    def owned(self, start: int, stop: int) -> Tensor:
        """This worker's ids in a range."""
        first = start + (self.group.rank - start) % self.group.size
        return torch.arange(first, max(first, stop), self.group.size)

    def _select(self, slots: Tensor) -> Tensor:
        if self._file is not None:
            return self._file.select(slots)[:, : self.shard.shape[1]]
        return self.shard.index_select(0, moved(slots, self.shard.device))
