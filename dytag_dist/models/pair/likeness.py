"""How alike the texts around a pair's two ends are, in the encoder's own space.

Nothing here is learned, so it cannot memorise the training period's nodes, and serves new ones as well.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dytag_dist.models.layers.basic import take
from dytag_dist.models.pair.partners import Partners
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


@dataclass(frozen=True)
class Profiles:
    """Each query has up to three: its own text, and the means of its partners' and of its events' texts."""

    nodes: Rows | None  # [queries, 1 + partners]
    events: Rows | None  # [queries, partners]

    @classmethod
    def of(
        cls, graph: GraphView, nodes: Tensor, partners: Partners, node_width: int, event_width: int
    ) -> Self:
        around = torch.cat([nodes[:, None], partners.nodes], dim=1)
        return cls(
            graph.node_features(around) if node_width else None,
            graph.event_features(partners.events) if event_width else None,
        )

    @staticmethod
    def width(node_width: int, event_width: int) -> int:
        of_nodes, of_events = 2 * bool(node_width), bool(event_width)
        return (of_nodes + of_events) ** 2 if node_width == event_width else of_nodes**2 + of_events

    def likeness(self, ends: Tensor) -> Tensor:
        """[pairs, width]: each profile of the source against each equally wide one of the destination."""
        bags = []
        if self.nodes:
            bags += [
                (self.nodes.index[:, :1], self.nodes.values),
                (self.nodes.index[:, 1:], self.nodes.values),
            ]
        if self.events:
            bags.append((self.events.index, self.events.values))
        by_width: dict[int, list[Tensor]] = {}
        for index, values in bags:
            by_width.setdefault(values.shape[1], []).append(F.embedding_bag(index, values, mode="sum"))
        cosines = []
        with torch.autocast(ends.device.type, enabled=False):
            for profiles in by_width.values():
                src, dst = take(F.normalize(torch.stack(profiles, dim=1), dim=2), ends).unbind(1)
                cosines.append((src @ dst.mT).flatten(1))
        # Some encoders put all texts within a few degrees. The log of the distance spreads them alike.
        return -4 * (1.01 - torch.cat(cosines, dim=1)).log()
