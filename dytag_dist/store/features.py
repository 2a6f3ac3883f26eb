"""Read-only input vectors: mapped from the machine's cache, copied to the device, or sharded over devices."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dytag_dist.data.arrays import Features
from dytag_dist.store.table import Route, ShardedTable
from dytag_dist.store.world import World

FeatureHome = Literal["copied", "sharded", "mapped"]


@dataclass
class Rows:
    """Vectors for some nodes or events, each distinct one once. Map `values`, then spread by `index`."""

    index: Tensor  # any shape, into `values`
    values: Tensor = field(default_factory=lambda: torch.empty(0))  # [distinct, width], set after planning


class FeatureTable:
    def __init__(
        self, features: Features, world: World, home: FeatureHome = "mapped", hot: Tensor | None = None
    ) -> None:
        """`hot` lists, sorted, the rows of a mapped table that the device keeps."""
        self.rows = torch.from_numpy(features.rows)
        self.vectors = torch.from_numpy(features.vectors)
        self.width = self.vectors.shape[1]
        self.world = world
        self.sharded: ShardedTable | None = None
        self.hot = hot
        if home == "copied":
            self.vectors = self.vectors.to(world.device)
        elif home == "sharded":
            shard = self.vectors[world.rank :: world.size].to(world.device).contiguous()
            self.sharded = ShardedTable(shard, world)
        elif hot is not None:
            self.hot_vectors = self.vectors[hot].to(world.device)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows of some nodes or events, and an index into them. Id -1 has the zero row."""
        return (self.rows[ids] * (ids >= 0)).unique(return_inverse=True)

    def fetch(self, rows: Tensor) -> Tensor:
        """Float32 vectors on the device. A collective if the table is sharded."""
        device = self.world.device
        if self.sharded is not None:
            return self.sharded.read(Route(rows, self.world), device).float()
        if self.hot is None:
            return self._streamed(rows).float()
        slots = torch.searchsorted(self.hot, rows).clamp(max=len(self.hot) - 1)
        cold = (self.hot[slots] != rows).nonzero()[:, 0]
        vectors = self.hot_vectors[slots.to(device)]
        return vectors.index_copy_(0, cold.to(device), self._streamed(rows[cold])).float()

    def read(self, ids: Tensor) -> Rows:
        rows, index = self.locate(ids)
        return Rows(index.to(self.world.device), self.fetch(rows))

    def _streamed(self, rows: Tensor) -> Tensor:
        return self.vectors.index_select(0, rows.to(self.vectors.device)).to(self.world.device)
