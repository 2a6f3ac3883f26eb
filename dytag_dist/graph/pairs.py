"""Which events joined two given nodes before a given moment."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.index import TemporalIndex
from dytag_dist.graph.lookups import places_in


@dataclass(frozen=True)
class PairHistory:
    """Earlier events from some sources to some destinations."""

    counts: Tensor  # [pairs], how many there have been in all
    events: Tensor  # [pairs, slots], the latest, newest first; -1 in an empty slot
    gaps: Tensor  # [pairs, slots] how long ago, in the time scale's unit; 0 in an empty slot
    mask: Tensor  # [pairs, slots], False in an empty slot


class PairIndex:
    """A temporal index whose owners are the distinct pairs of nodes. Built on first use.

    Withholding a node removes all of a pair's events or none, so training needs no index of its own.
    """

    def __init__(self, graph: GraphArrays, cache: MachineCache, directed: bool) -> None:
        self._graph, self._cache, self._directed = graph, cache, directed

    @property
    def is_built(self) -> bool:
        return "_arrays" in vars(self)

    def ranked(self, src: Tensor, dst: Tensor, cuts: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """As `TemporalIndex.ranked`, in the shape to which the ends broadcast."""
        owners, known = self._owners(src, dst)
        return TemporalIndex(self._arrays["keys"], self._graph.events).ranked(owners, cuts * known, ranks)

    def earliest(self, src: Tensor, dst: Tensor, cuts: Tensor) -> Tensor:
        """Each pair's first event if it precedes the cut, else -1. One search, where `ranked` takes three."""
        owners, known = self._owners(src, dst)
        events = self._arrays["firsts"].take(owners)
        return torch.where(known & (events < cuts), events, -1)

    def _owners(self, src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
        """Any owner where a pair has no event, as with an unknown node; and where it has one."""
        pairs, nodes = self._arrays["pairs"], self._graph.nodes
        real = ((src >= 0) & (src < nodes)) & ((dst >= 0) & (dst < nodes))
        asked = self._numbers(src, dst) * real
        owners = places_in(pairs, asked).clamp_(max=len(pairs) - 1)
        return owners, real & (pairs.take(owners) == asked)

    def _numbers(self, src: Tensor, dst: Tensor) -> Tensor:
        nodes = self._graph.nodes
        return src * nodes + dst if self._directed else torch.minimum(src * nodes + dst, dst * nodes + src)

    @cached_property
    def _arrays(self) -> dict[str, Tensor]:
        key = {"kind": "pairs", "graph": self._graph.fingerprint, "directed": self._directed}
        arrays = self._cache.arrays(key, self._build)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _build(self, folder: Path) -> None:
        graph = self._graph
        pairs = self._numbers(torch.from_numpy(graph.src), torch.from_numpy(graph.dst)).numpy()
        events = pairs.argsort(kind="stable")
        pairs = pairs[events]
        opens = np.append(True, pairs[1:] != pairs[:-1])
        np.save(folder / "pairs.npy", pairs[opens])
        np.save(folder / "firsts.npy", events[opens])
        np.save(folder / "keys.npy", (opens.cumsum() - 1) * (graph.events + 1) + events)
