"""Which events went from one given node to another before a given moment."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.index import TemporalIndex


@dataclass(frozen=True)
class PairHistory:
    """Earlier events from some sources to some destinations."""

    counts: Tensor  # [pairs], how many there have been in all
    events: Tensor  # [pairs, slots], the latest, newest first; -1 in an empty slot
    gaps: Tensor  # [pairs, slots] how long ago, in the time scale's unit; 0 in an empty slot
    mask: Tensor  # [pairs, slots], False in an empty slot


class PairIndex:
    """A temporal index whose owners are the distinct (source, destination) pairs. Built on first use.

    Withholding a node removes all of a pair's events or none, so training needs no index of its own.
    """

    def __init__(self, graph: GraphArrays, cache: MachineCache, device: torch.device | str = "cpu") -> None:
        self._graph, self._cache, self._device = graph, cache, device

    def to(self, device: torch.device) -> "PairIndex":
        return PairIndex(self._graph, self._cache, device)

    @property
    def is_built(self) -> bool:
        return "_built" in vars(self)

    def before(self, src: Tensor, dst: Tensor, cuts: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each pair's number of events before its cut, and the last `count`. An unknown node has none."""
        pairs, index = self._built
        asked = src * self._graph.nodes + dst
        owners = torch.searchsorted(pairs, asked).clamp(max=len(pairs) - 1)
        cuts = cuts * ((pairs[owners] == asked) & (dst >= 0) & (dst < self._graph.nodes))
        first, end = index.span(owners, cuts)
        return end - first, index.latest(owners, cuts, count)

    @cached_property
    def _built(self) -> tuple[Tensor, TemporalIndex]:
        graph = self._graph
        arrays = self._cache.arrays({"kind": "pairs", "graph": graph.fingerprint}, self._build)
        pairs, keys = (torch.from_numpy(arrays[name]).to(self._device) for name in ("pairs", "keys"))
        return pairs, TemporalIndex(keys, graph.events)

    def _build(self, folder: Path) -> None:
        graph = self._graph
        pairs = graph.src * graph.nodes + graph.dst
        events = pairs.argsort(kind="stable")
        pairs = pairs[events]
        opens = np.append(True, pairs[1:] != pairs[:-1])
        np.save(folder / "pairs.npy", pairs[opens])
        np.save(folder / "keys.npy", (opens.cumsum() - 1) * (graph.events + 1) + events)
