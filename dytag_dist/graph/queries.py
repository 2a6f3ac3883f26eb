"""The pairs that a model is asked about, with each (node, time) listed once."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ends:
    """One end of every pair."""

    distinct: Tensor  # the queries that occur at this end
    slots: Tensor  # [events, candidates] into `distinct`

    @classmethod
    def of(cls, queries: Tensor) -> Self:
        return cls(*queries.unique(return_inverse=True))

    @property
    def queries(self) -> Tensor:
        return self.distinct[self.slots]


@dataclass(frozen=True)
class Queries:
    """Each event has one source and some candidate destinations; of a real event, the true one is first."""

    nodes: Tensor  # [queries]
    times: Tensor  # [queries], in the dataset's unit
    counts: Tensor  # [queries], how many pair ends each stands for
    src: Ends
    dst: Ends
    scored: bool  # False when the events are only replayed into node memory

    @classmethod
    def of(
        cls,
        src: Tensor,
        candidates: Tensor,
        times: Tensor,
        *,
        share_columns: bool = True,
        scored: bool = True,
    ) -> Self:
        """Without `share_columns`, each column of candidates has queries of its own."""
        distinct_times, moments = times.unique(return_inverse=True)
        ends = torch.stack([src[:, None].expand_as(candidates), candidates])
        keys = ends * len(distinct_times) + moments[:, None]
        columns = 1 if share_columns else candidates.shape[1]
        keys, slots, counts = (keys * columns + torch.arange(columns)).unique(
            return_inverse=True, return_counts=True
        )
        keys = keys // columns
        nodes, when = keys // len(distinct_times), distinct_times[keys % len(distinct_times)]
        return cls(nodes, when, counts.float(), Ends.of(slots[0]), Ends.of(slots[1]), scored)

    def true_ends(self) -> tuple[Tensor, Tensor]:
        """For each event's source and then each event's destination: its query, and the other end's."""
        src, dst = self.src.queries[:, 0], self.dst.queries[:, 0]
        return torch.cat([src, dst]), torch.cat([dst, src])
