"""The nodes that a list may hold: those that were at the ranked end of an event before the query's time."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dytag_dist.inference.trained import LoadedModel


class Catalogue:
    def __init__(self, loaded: LoadedModel, *, reverse: bool, exclude_linked: bool) -> None:
        """With `reverse`, destinations ask and sources are ranked."""
        graph, stream = loaded.graph, loaded.stream
        self.stream, self.reverse, self.exclude_linked = stream, reverse, exclude_linked
        self.asking, self.ranked = (stream.dst, stream.src) if reverse else (stream.src, stream.dst)

        def build(folder: Path) -> None:
            nodes, events = np.unique(self.ranked.numpy(), return_index=True)
            firsts = np.full(graph.nodes, graph.events)
            firsts[nodes] = events
            for name, array in (("nodes", nodes), ("firsts", firsts), ("arrivals", np.sort(events))):
                np.save(folder / f"{name}.npy", array)

        arrays = loaded.cache.arrays({"kind": "catalogue", "graph": graph.fingerprint, "of": reverse}, build)
        self.nodes = torch.from_numpy(arrays["nodes"])  # sorted
        self.firsts = torch.from_numpy(arrays["firsts"])  # for every node, the event that brought it in
        self.arrivals = torch.from_numpy(arrays["arrivals"])  # those events, sorted

    def sizes(self, times: Tensor) -> Tensor:
        return torch.searchsorted(self.arrivals, self.stream.cuts(times))

    def holds(self, nodes: Tensor, times: Tensor) -> Tensor:
        """For nodes of the dataset. The tensors broadcast."""
        return self.firsts[nodes] < self.stream.cuts(times)

    def at(self, time: Tensor) -> Tensor:
        return self.nodes[self.holds(self.nodes, time)]

    def left_out(self, askers: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Rows, and a node of the catalogue that each must not be offered."""
        stream = self.stream
        events, counts = stream.index.listed(
            askers, stream.cuts(times), len(stream.src) * self.exclude_linked
        )
        rows = torch.repeat_interleave(counts)
        linked = self.asking[events] == askers[rows]
        # A node is offered to itself only once it has made a self-loop.
        own = (askers < len(self.firsts)).nonzero()[:, 0]
        if len(own := own[self.holds(askers[own], times[own])]):
            own = own[stream.first_meetings(askers[own], askers[own], times[own]) < 0]
        return torch.cat([rows[linked], own]), torch.cat([self.ranked[events[linked]], askers[own]])
