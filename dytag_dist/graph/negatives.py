"""False destinations and false pairs for true events."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.errors import DataError
from dytag_dist.graph.hashing import keyed_integers


def uniform_negatives(pool: Tensor, draws: Tensor, avoid: Tensor | None = None) -> Tensor:
    """A member of the sorted `pool` for each random integer, never the one to `avoid`, which it holds."""
    if avoid is None:
        return pool[draws % len(pool)]
    if len(pool) < 2:
        raise DataError("every event has the same destination, so there is no false one to tell it from")
    slots = draws % (len(pool) - 1)
    return pool[slots + (slots >= torch.searchsorted(pool, avoid))]


@dataclass(frozen=True)
class Untaken:
    """The non-negative integers outside a set, numbered in order. A draw among them needs no rejection."""

    taken: Tensor  # sorted, distinct
    below: Tensor  # how many untaken integers lie below each of them

    @staticmethod
    def save(folder: Path, taken: np.ndarray) -> None:
        taken = np.unique(taken)
        np.save(folder / "taken.npy", taken)
        np.save(folder / "below.npy", taken - np.arange(len(taken)))

    def span(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """The number of the first one in each range, and how many it holds."""
        first, end = (bound - torch.searchsorted(self.taken, bound) for bound in (start, stop))
        return first, (end - first).clamp(min=0)

    def __getitem__(self, numbers: Tensor) -> Tensor:
        return numbers + torch.searchsorted(self.below, numbers, right=True)


class PastPairs:
    """Historical and inductive negatives (Poursafaei et al., 2022): pairs that were linked, and now are not.

    Pairs are numbered as they first occur, so those that arose in any stretch of the stream are a range.
    """

    def __init__(self, graph: GraphArrays, cache: MachineCache) -> None:
        def build(folder: Path) -> None:
            _, firsts, pairs = np.unique(graph.src * graph.nodes + graph.dst, True, True)
            ordered = np.sort(firsts)
            np.save(folder / "firsts.npy", ordered)
            Untaken.save(folder, _cuts(graph) * len(firsts) + ordered.searchsorted(firsts)[pairs])

        arrays = _tensors(cache.arrays({"kind": "past pairs", "graph": graph.fingerprint}, build))
        self.time, self.firsts = torch.from_numpy(graph.time), arrays.pop("firsts")
        self.absent = Untaken(**arrays)  # of `cut * pairs + pair`

    def draw(self, events: Tensor, draws: Tensor, since: int = 0) -> Tensor:
        """For each event, an earlier one whose pair does not occur at its time; -1 if there is none.

        Uniform over the distinct pairs that first occurred at event `since` or later.
        """
        cuts = torch.searchsorted(self.time, self.time[events])
        base = cuts * len(self.firsts)
        oldest, end = torch.searchsorted(self.firsts, since), torch.searchsorted(self.firsts, cuts)
        first, count = self.absent.span(base + oldest, base + end)
        pairs = self.absent[first + draws % count.clamp(min=1)] - base
        return torch.where(count > 0, self.firsts[pairs * (count > 0)], -1)


class Rivals:
    """Distinct destinations to rank a true one against. None is linked to the source at the event's time."""

    def __init__(
        self, graph: GraphArrays, nodes: Tensor, seed: int, cache: MachineCache, of_sources: bool = False
    ) -> None:
        """`nodes` are all that occur at the ranked end. With `of_sources`, the two ends change roles."""
        asking, ranked = (graph.dst, graph.src) if of_sources else (graph.src, graph.dst)

        def build(folder: Path) -> None:
            pool = nodes[keyed_integers(seed, nodes).argsort()].numpy()
            places = np.zeros(graph.nodes, np.int64)
            places[pool] = np.arange(len(pool))
            _, askers = np.unique(_cuts(graph) * graph.nodes + asking, return_inverse=True)
            np.save(folder / "pool.npy", pool)
            np.save(folder / "askers.npy", askers)
            Untaken.save(folder, askers * len(pool) + places[ranked])

        kind = "rival sources" if of_sources else "rivals"
        arrays = _tensors(cache.arrays({"kind": kind, "graph": graph.fingerprint, "seed": seed}, build))
        self.pool, self.askers = arrays.pop("pool"), arrays.pop("askers")  # an asker is a source at a time
        self.unlinked = Untaken(**arrays)  # of `asker * len(pool) + place`

    def draw(self, events: Tensor, draws: Tensor, count: int) -> Tensor:
        """[events, count], from one random integer each; -1 in the slots that too small a pool leaves.

        The shuffled pool is turned by a random step and cut into `count` runs, and each run gives one.
        """
        base = self.askers[events, None] * len(self.pool)
        first, size = self.unlinked.span(base, base + len(self.pool))
        edges = size * torch.arange(count + 1) // count
        lengths, size = edges.diff(), size.clamp(min=1)
        within = keyed_integers(draws[:, None], torch.arange(count)) % lengths.clamp(min=1)
        places = self.unlinked[first + (draws[:, None] % size + edges[:, :-1] + within) % size] - base
        return torch.where(lengths > 0, self.pool[places * (lengths > 0)], -1)


def _cuts(graph: GraphArrays) -> np.ndarray:
    return graph.time.searchsorted(graph.time)


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
