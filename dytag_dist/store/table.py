"""A table whose row `i` belongs to rank `i % group.size`."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.store.paging import MappedRows, zeros_on_disk
from dytag_dist.store.routes import Route, slots_of
from dytag_dist.store.transfers import gathered, moved

Home = Literal["device", "host", "disk"]


class ShardedTable:
    """Reads and writes are collectives: every worker calls them, if need be with no ids."""

    def __init__(self, shard: Tensor, group: WorkerGroup, file: MappedRows | None = None) -> None:
        self.shard = shard  # [1 + this worker's rows, width]; the first is row -1, of zeros
        self.group = group
        self._file = file  # behind a shard on disk

    @classmethod
    def zeros(cls, rows: int, width: int, group: WorkerGroup, home: Home, scratch: Path) -> Self:
        shape = (1 + -(-rows // group.size), width)
        if home == "device":
            return cls(torch.zeros(shape, device=group.device), group)
        if home == "host":
            # Unlike torch's, numpy's zeros take no memory until they are written.
            return cls(torch.from_numpy(np.zeros(shape, np.float32)), group)
        file = MappedRows(zeros_on_disk(shape, np.dtype(np.float32), scratch))
        return cls(file.tensor, group, file)

    def read(self, route: Route) -> Tensor:
        """On the group's device."""
        return route.from_owners(self._select(self._slots(route), self.group.device), self.group)

    def write(self, route: Route, rows: Tensor) -> None:
        self.put(route, route.to_owners(rows, self.group))

    def put(self, route: Route, arrived: Tensor) -> None:
        """The part of a write that needs no other worker. The route's ids are distinct."""
        self.shard.index_copy_(0, self._slots(route), moved(arrived, self.shard.device))

    def get(self, ids: np.ndarray) -> Tensor:
        """A host copy of rows that this worker owns."""
        return self._select(moved(slots_of(ids, self.group), self.shard.device), torch.device("cpu"))

    def local(self, ids: np.ndarray) -> Route:
        """To `put` rows that this worker owns and holds."""
        return Route(ids, slots_of(ids, self.group))

    def keep_columns(self, width: int) -> None:
        """Later reads and writes are of the first `width` columns."""
        self.shard = self.shard[:, :width]

    def owned(self, start: int, stop: int) -> np.ndarray:
        """This worker's ids in a range."""
        return np.arange(start + (self.group.rank - start) % self.group.size, stop, self.group.size)

    def _slots(self, route: Route) -> Tensor:
        return slots_of(route.ids, self.group) if self.shard.is_cpu else moved(route.slots, self.shard.device)

    def _select(self, slots: Tensor, device: torch.device) -> Tensor:
        if self._file is not None:
            return self._file.select(slots, device)[:, : self.shard.shape[1]]
        return gathered(self.shard, slots, device)
