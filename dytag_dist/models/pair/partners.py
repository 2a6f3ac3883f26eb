"""Each node's latest distinct neighbours, while a batch is planned."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dytag_dist.graph.stream import History


@dataclass(frozen=True)
class Partners:
    """Each field but the last is [nodes, slots], newest first, and 0 or False in an empty slot."""

    nodes: Tensor  # -1 in an empty slot
    events: Tensor  # the last with that partner; -1 in an empty slot
    times: Tensor
    gaps: Tensor
    outgoing: Tensor
    places: Tensor  # of that event in the history
    counts: Tensor  # of the history's events with that partner
    sent: Tensor  # how many of them the node sent
    variety: Tensor  # [nodes], the history's distinct partners

    @classmethod
    def of(cls, history: History, count: int) -> Self:
        """Where a node writes to one partner again and again, its last events alone would show no other."""
        ordered, order = history.neighbors.sort(dim=1, stable=True)
        runs = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        runs = torch.empty_like(runs).scatter_(1, order, runs)
        length, empty = runs.shape[1], torch.zeros_like(runs)
        places = torch.where(history.mask, torch.arange(length), length)
        newest = (empty + length).scatter_reduce_(1, runs, places, "amin")
        places, chosen = newest.topk(count, dim=1, largest=False)
        mask = places < length
        places = places * mask

        def at_places(values: Tensor, absent: int | bool) -> Tensor:
            return torch.where(mask, values.gather(1, places), absent)

        def totals(flags: Tensor) -> Tensor:
            return empty.scatter_add(1, runs, flags.long()).gather(1, chosen) * mask

        return cls(
            at_places(history.neighbors, -1),
            at_places(history.events, -1),
            at_places(history.times, 0),
            at_places(history.gaps, 0),
            at_places(history.outgoing, False),
            places,
            totals(history.mask),
            totals(history.outgoing),
            (newest < length).sum(1),
        )
