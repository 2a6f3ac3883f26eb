"""Which events a node took part in before a given moment."""

import numpy as np
import torch
from torch import Tensor

from dytag_dist.graph.compiled import compiled
from dytag_dist.graph.lookups import flat, lower_bounds, places_in


class TemporalIndex:
    """Sorted `owner * (events + 1) + event` keys. Events are numbered in time order, so that is enough.

    A `cut` is the number of events that precede a moment.
    """

    def __init__(self, keys: Tensor, events: int, name: str = "") -> None:
        """One that lists only some of the events has a name that tells which."""
        self.keys, self.name = keys, name
        self.stride = events + 1

    def span(self, owners: Tensor, cuts: Tensor) -> tuple[Tensor, Tensor]:
        """Where each owner's events before its cut begin and end among the keys."""
        base = owners * self.stride
        return places_in(self.keys, base), places_in(self.keys, base + cuts)

    def latest(self, owners: Tensor, cuts: Tensor, count: int) -> Tensor:
        """[owners, count] events before each cut, newest first, then -1."""
        return torch.from_numpy(_latest(self.keys.numpy(), flat(owners) * self.stride, flat(cuts), count))

    def ranked(self, owners: Tensor, cuts: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """How many events precede each cut; and the rank-th latest of them, then the earliest, or -1."""
        first, end = (bound[..., None] for bound in self.span(owners, cuts))
        slots = torch.cat([end - ranks, first], dim=-1)
        return (end - first)[..., 0], self._events_at(slots, (slots >= first) & (slots < end))

    def drawn(self, owners: Tensor, cuts: Tensor, draws: Tensor) -> Tensor:
        """One event before the cut for each of [owners, count] random integers; -1 where there is none."""
        first, end = (bound[:, None] for bound in self.span(owners, cuts))
        slots = first + draws % (end - first).clamp(min=1)
        return self._events_at(slots, slots < end)

    def listed(self, owners: Tensor, cuts: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """Up to `limit` last events before each cut, owner after owner; and how many each one has."""
        first, end = self.span(owners, cuts)
        lengths = (end - first).clamp(max=limit)
        shifts = (end - lengths.cumsum(0)).repeat_interleave(lengths)
        return self.keys[shifts + torch.arange(len(shifts))] % self.stride, lengths

    def _events_at(self, slots: Tensor, real: Tensor) -> Tensor:
        return torch.where(real, self.keys.take(slots * real) % self.stride, -1)


@compiled
def _latest(keys: np.ndarray, bases: np.ndarray, cuts: np.ndarray, count: int) -> np.ndarray:
    events = np.full((len(bases), count), -1, np.int64)
    for row, end in enumerate(lower_bounds(keys, bases + cuts)):
        for slot in range(min(count, end)):
            if keys[end - 1 - slot] < bases[row]:
                break
            events[row, slot] = keys[end - 1 - slot] - bases[row]
    return events


def node_keys(src: np.ndarray, dst: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Index keys that list each of `events` under both its ends, and a self-loop once."""
    stride = len(src) + 1
    sources, destinations = src[events], dst[events]
    keys = np.concatenate(
        [sources * stride + events, (destinations * stride + events)[sources != destinations]]
    )
    keys.sort()
    return keys
