"""The event stream as tensors, and the histories that can be read from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.index import TemporalIndex, node_keys
from dytag_dist.graph.pairs import PairHistory, PairIndex
from dytag_dist.graph.timescale import TimeScale


@dataclass(frozen=True)
class History:
    """Earlier events of some nodes. Each field is [nodes, slots]."""

    events: Tensor  # -1 in an empty slot
    neighbors: Tensor  # the other end; -1 in an empty slot
    outgoing: Tensor  # whether the node was the source
    times: Tensor  # in the dataset's unit, for sampling a further hop
    gaps: Tensor  # how long ago, in the time scale's unit; 0 in an empty slot
    mask: Tensor  # False in an empty slot


@dataclass(frozen=True)
class Stream:
    src: Tensor
    dst: Tensor
    time: Tensor
    index: TemporalIndex
    scale: TimeScale
    pairs: PairIndex | None = None

    @classmethod
    def of(cls, graph: GraphArrays, scale: TimeScale, cache: MachineCache) -> Self:
        def build(folder: Path) -> None:
            np.save(folder / "keys.npy", node_keys(graph.src, graph.dst, np.arange(graph.events)))

        keys = cache.arrays({"kind": "index", "graph": graph.fingerprint}, build)["keys"]
        tensor: Callable[[np.ndarray], Tensor] = torch.from_numpy
        index = TemporalIndex(tensor(keys), graph.events)
        return cls(
            tensor(graph.src), tensor(graph.dst), tensor(graph.time), index, scale, PairIndex(graph, cache)
        )

    def to(self, device: torch.device) -> Self:
        """A copy that answers on the device, under `with device`."""
        parts = {name: part.to(device) for name, part in vars(self).items() if hasattr(part, "to")}
        return replace(self, **parts)

    def cuts(self, times: Tensor) -> Tensor:
        """How many events are strictly earlier than each time."""
        return torch.searchsorted(self.time, times.contiguous())

    def latest(self, nodes: Tensor, times: Tensor, count: int) -> History:
        return self._history(nodes, times, self.index.latest(nodes, self.cuts(times), count))

    def uniform(self, nodes: Tensor, times: Tensor, count: int, *keys: int | Tensor) -> History:
        """Draws with replacement, as a function of `keys`, the node and the events before its time."""
        cuts = self.cuts(times)
        draws = keyed_integers(keyed_integers(*keys, nodes, cuts)[:, None], torch.arange(count))
        return self._history(nodes, times, self.index.drawn(nodes, cuts, draws))

    def recent(
        self, nodes: Tensor, times: Tensor, count: int, rate: float, horizon: int, *keys: int | Tensor
    ) -> History:
        """As `uniform`, but among the last `horizon` events, each with weight exp(-`rate` · its gap)."""
        cuts = self.cuts(times)
        events = self.index.latest(nodes, cuts, horizon)
        then = self.time[events]
        behind = self.scale.gaps(then[:, :1], then).double()  # the newest, or every weight could underflow
        totals = torch.where(events >= 0, (-rate * behind).exp(), 0).cumsum(1)
        draws = keyed_integers(keyed_integers(*keys, nodes, cuts)[:, None], torch.arange(count))
        slots = torch.searchsorted(totals, draws.double() / 2.0**63 * totals[:, -1:])
        return self._history(nodes, times, events.gather(1, slots))

    def neighbors(self, nodes: Tensor, times: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """The other ends of up to `limit` last events, node after node; and where each node's begin."""
        events, lengths = self.index.listed(nodes, self.cuts(times), limit)
        others = self.src[events] + self.dst[events] - nodes.repeat_interleave(lengths)
        return others, lengths.cumsum(0) - lengths

    def pair_history(self, src: Tensor, dst: Tensor, times: Tensor, count: int) -> PairHistory:
        assert self.pairs is not None
        counts, events = self.pairs.before(src, dst, self.cuts(times), count)
        then = torch.where(events >= 0, self.time[events], times[:, None])
        return PairHistory(counts, events, self.scale.gaps(times[:, None], then), events >= 0)

    def _history(self, nodes: Tensor, times: Tensor, events: Tensor) -> History:
        mask = events >= 0
        src, dst = self.src[events], self.dst[events]
        outgoing = (src == nodes[:, None]) & mask
        neighbors = torch.where(mask, torch.where(outgoing, dst, src), -1)
        then = torch.where(mask, self.time[events], times[:, None])
        return History(events, neighbors, outgoing, then, self.scale.gaps(times[:, None], then), mask)
