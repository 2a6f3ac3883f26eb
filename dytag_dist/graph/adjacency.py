"""Each node's events with their other ends, laid out for walks."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.graph.compiled import compiled, inlined
from dytag_dist.graph.index import TemporalIndex


class Adjacency(NamedTuple):
    """An event has a place among each of its ends' events, the same as in the temporal index."""

    starts: np.ndarray  # [nodes + 1] the place of a node's first event
    events: np.ndarray  # [places]
    others: np.ndarray  # [places] the event's other end
    twins: np.ndarray  # [places] the event's place among that end's


def adjacencies(graph: GraphArrays, machine_cache: MachineCache) -> Callable[[TemporalIndex], Adjacency]:
    """Builds that of an index on first use."""

    def build(keys: np.ndarray, folder: Path) -> None:
        events = keys % (graph.events + 1)
        starts = keys.searchsorted(np.arange(graph.nodes + 1) * (graph.events + 1))
        found = np.empty((3, len(keys)), np.int32 if len(keys) < 2**31 else np.int64)
        _join_ends(graph.src, graph.dst, np.flatnonzero(np.bincount(events)), starts.copy(), found)
        for name, array in zip(Adjacency._fields, (starts, *found), strict=True):
            np.save(folder / f"{name}.npy", array)

    @cache
    def of(index: TemporalIndex) -> Adjacency:
        key = {"kind": "adjacency", "graph": graph.fingerprint, "index": index.name}
        return Adjacency(**machine_cache.arrays(key, lambda folder: build(index.keys.numpy(), folder)))

    return of


@compiled
def _join_ends(
    src: np.ndarray, dst: np.ndarray, listed: np.ndarray, ends: np.ndarray, found: np.ndarray
) -> None:
    events, others, twins = found
    for event in listed:
        one, other = src[event], dst[event]
        here, there = ends[one], ends[other]
        events[here], others[here], twins[here] = event, other, there
        events[there], others[there], twins[there] = event, one, here
        ends[one], ends[other] = here + 1, there + 1


@inlined
def places_before(graph: Adjacency, node: int, cut: int) -> tuple[int, int]:
    """Where the node's events before the cut begin and end. A node that the graph lacks has none."""
    if not 0 <= node < len(graph.starts) - 1:
        return 0, 0
    start, end = graph.starts[node], graph.starts[node + 1]
    size = end - start
    if size == 0 or graph.events[end - 1] < cut:
        return start, end
    end = start
    while size > 1:
        end += size // 2 * (graph.events[end + size // 2 - 1] < cut)
        size -= size // 2
    return start, end
