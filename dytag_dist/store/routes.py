"""How rows travel between the workers that want them and those that own them. A route needs only ids."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.store.transfers import moved


@dataclass(frozen=True)
class Route:
    """Row `i` belongs to rank `i % workers`. Each worker has its own row -1, of zeros."""

    ids: np.ndarray  # that reach this owner, sender after sender
    slots: Tensor  # of those in its shard
    order: Tensor | None = None  # of the rows that this worker sends, or of those that come back to it
    sent: list[int] = field(default_factory=list)  # ids to each owner; empty for one worker
    received: list[int] = field(default_factory=list)

    @classmethod
    def for_reading(cls, ids: np.ndarray, group: WorkerGroup) -> Self:
        """A collective."""
        if group.size == 1:
            return cls(ids, slots_of(ids, group))
        owners = np.where(ids < 0, group.rank, ids % group.size)
        order, sent = _by_rank(owners), np.bincount(owners, minlength=group.size).tolist()
        arrived, received = group.announce(ids[order], sent)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return cls(arrived, slots_of(arrived, group), torch.from_numpy(back), sent, received)

    @classmethod
    def for_writing(
        cls, ids: np.ndarray, senders: np.ndarray, places: np.ndarray, group: WorkerGroup
    ) -> tuple[Self, np.ndarray]:
        """From all workers' ids, so that nothing need be asked. Each is at a place in its sender's rows.

        Also returns which of them reach this owner.
        """
        owners = ids % group.size
        leaving, arriving = np.flatnonzero(senders == group.rank), np.flatnonzero(owners == group.rank)
        leaving, arriving = leaving[_by_rank(owners[leaving])], arriving[_by_rank(senders[arriving])]
        sent, received = (
            np.bincount(ranks, minlength=group.size).tolist()
            for ranks in (owners[leaving], senders[arriving])
        )
        order = torch.from_numpy(places[leaving])
        return cls(ids[arriving], slots_of(ids[arriving], group), order, sent, received), arriving

    def to_owners(self, rows: Tensor, group: WorkerGroup) -> Tensor:
        rows = self._ordered(rows)
        return group.exchange(rows, self.sent, self.received) if group.size > 1 else rows

    def from_owners(self, rows: Tensor, group: WorkerGroup) -> Tensor:
        return self._ordered(group.exchange(rows, self.received, self.sent)) if group.size > 1 else rows

    def _ordered(self, rows: Tensor) -> Tensor:
        assert self.order is not None
        return rows.index_select(0, moved(self.order, rows.device))


def slots_of(ids: np.ndarray, group: WorkerGroup) -> Tensor:
    """A shard begins with row -1."""
    return torch.from_numpy(ids // group.size + 1)


def _by_rank(ranks: np.ndarray) -> np.ndarray:
    return ranks.astype(np.int16).argsort(kind="stable")  # NumPy sorts short integers by counting
