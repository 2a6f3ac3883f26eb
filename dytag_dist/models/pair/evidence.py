"""What counting tells of a pair: numbers for the pair, and for each latest partner of its two ends.

Counts and ages are logarithms, with -1 for an event that never was. None depends on how nodes are numbered.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History, Milestones
from dytag_dist.models.layers.basic import take
from dytag_dist.models.pair.partners import Partners
from dytag_dist.store.view import GraphView

Part = Literal["history", "shared", "walks"]
_NODE_RANKS = (1, 2, 3, 5, 10, 20, 50, 150)
_PAIR_RANKS = (1, 2, 3, 5, 10, 30)
_PARTNER_RANKS = (1, 5)
_EVENTS_A_PARTNER = 4  # how far back partners are looked for
_SAME_SITTING = 10  # events of the stream; two that are so far apart count as half coincident
# Numbers for the pair, and for each partner.
_ACTIVITY_WIDTHS = (2 * (2 * len(_NODE_RANKS) + 6), 2 * len(_PARTNER_RANKS) + 9)
_WIDTHS: dict[Part, tuple[int, int]] = {
    "history": (3 * len(_PAIR_RANKS) + 9, 1),
    "shared": (2, 5),
    "walks": (4, 4),
}

Numbers = tuple[list[Tensor], list[Tensor]]  # each [pairs, ...], and each [pairs, 2, partners, ...]


@dataclass(frozen=True)
class Evidence:
    of_pairs: Tensor  # [pairs, width]
    of_partners: Tensor  # [2, pairs, partners, width]
    mask: Tensor  # [2, pairs, partners]


def evidence_widths(parts: Collection[Part]) -> tuple[int, int]:
    of_pairs, of_partners = zip(_ACTIVITY_WIDTHS, *(_WIDTHS[part] for part in parts), strict=True)
    return sum(of_pairs), sum(of_partners)


class Counting:
    """`ends` is [pairs, 2] queries. What concerns one end alone is counted once for each query."""

    def __init__(self, graph: GraphView, queries: Queries, ends: Tensor, partners: int) -> None:
        self.graph, self.queries, self.ends = graph, queries, ends
        self.history = graph.latest(queries.nodes, queries.times, _EVENTS_A_PARTNER * partners)
        self.partners = Partners.of(self.history, partners)
        self.own = graph.milestones(queries.nodes, queries.times, _NODE_RANKS)
        self.theirs = graph.milestones(self.partners.nodes, queries.times[:, None], _PARTNER_RANKS)
        self.nodes, self.times = take(queries.nodes, ends), take(queries.times, ends[:, 0])
        self.neighbors, self.events = take(self.partners.nodes, ends), take(self.partners.events, ends)
        self.is_other_end = self.neighbors == self.nodes.flip(1)[..., None]

    def evidence(self, parts: Collection[Part]) -> Evidence:
        optional = {"history": self._history, "shared": self._shared, "walks": self._walks}
        found = [self._activity(), *(numbers() for part, numbers in optional.items() if part in parts)]
        mask = self.neighbors >= 0
        of_pairs = [values for numbers, _ in found for values in numbers]
        of_partners = [values.transpose(0, 1) for _, numbers in found for values in numbers]
        return Evidence(_columns(of_pairs, 1), _columns(of_partners, 3), mask.transpose(0, 1))

    def _activity(self) -> Numbers:
        """How busy each end and each partner has been, lately and in all."""
        own, theirs, partners, ends = self.own, self.theirs, self.partners, self.ends
        of_nodes = [_log(own.counts), *_ages(own), _log(partners.variety), *_directions(self.history)]
        then = self.graph.milestones(partners.nodes, partners.times, (1,))
        lags = own.lags[:, :1] + own.events[:, :1] - partners.events
        of_partners = [
            *(
                _log(values)
                for values in (partners.gaps, lags.clamp(min=0), partners.places, partners.counts)
            ),
            2.0 * partners.outgoing,
            2 * partners.sent / partners.counts.clamp(min=1),
            _log(theirs.counts),
            _log(theirs.counts - then.counts),
            _ages(theirs)[1],
        ]
        # Nodes that arose together, or that were last visited together, tend to be visited together again.
        other = take(own.events, ends.flip(1))[:, :, None]
        return [take(_columns(of_nodes, 1), ends)], [
            take(_columns(of_partners, 2), ends),
            _apart(take(theirs.events[..., -1], ends), other[..., -1]),
            _apart(take(then.events[..., 0], ends), other[..., 0]),
        ]

    def _history(self) -> Numbers:
        """The pair's own events, and how many each end has had since."""
        src, dst = self.nodes.unbind(1)
        met = self.graph.milestones(src, self.times, _PAIR_RANKS, others=dst)
        events = met.events[:, None, 0:3:2]
        since = take(self.own.counts, self.ends)[..., None] - self.graph.counts_through(
            self.nodes[..., None], events
        )
        numbers = [_log(met.counts), *_ages(met), _signs(met), 2.0 * (src == dst)]
        return [*numbers, torch.where(events >= 0, _log(since), -1)], [3.0 * self.is_other_end]

    def _shared(self) -> Numbers:
        """The events between each partner and the other end, at any time before."""
        others = self.nodes.flip(1)[..., None]
        met = self.graph.milestones(self.neighbors, self.times[:, None, None], (1,), others=others)
        last = [values[..., 0] for values in (*_ages(met), _signs(met))]
        return [_log((met.counts > 0).sum(2))], [
            _log(met.counts),
            *last,
            _apart(met.events[..., 0], self.events),
        ]

    def _walks(self) -> Numbers:
        """Which of the source's partners have met which of the destination's, as bipartite ones can."""
        nodes = torch.where(self.is_other_end, -1, self.neighbors)
        met = self.graph.first_meetings(nodes[:, 0, :, None], nodes[:, 1, None], self.times[:, None, None])
        rarity = take(self.theirs.counts.clamp(min=1).rsqrt(), self.ends)
        found = (met >= 0).float()
        weights = [found, found * (100 * rarity[:, 0, :, None]) * rarity[:, 1, None]]
        for events in (self.events[:, 0, :, None], self.events[:, 1, None]):
            weights.append(30 * _SAME_SITTING * found / (met - events).float().abs_().add_(_SAME_SITTING))
        walks = torch.stack(weights)
        by_partner = torch.stack([walks.sum(3), walks.sum(2)], dim=2).movedim(0, -1)
        return [_log(by_partner[:, 0].sum(1))], [_log(by_partner)]


def _log(values: Tensor) -> Tensor:
    return values.float().log1p()


def _columns(values: list[Tensor], axes: int) -> Tensor:
    return torch.cat([part.reshape(*part.shape[:axes], -1) for part in values], dim=axes)


def _ages(found: Milestones) -> list[Tensor]:
    """By the clock, and in events of the stream, which tells a quiet node from a quiet hour."""
    return [torch.where(found.events >= 0, _log(age), -1) for age in (found.gaps, found.lags)]


def _signs(found: Milestones) -> Tensor:
    return 4.0 * found.outgoing - 2.0 * (found.events >= 0)


def _directions(history: History) -> list[Tensor]:
    return [3 * history.outgoing.sum(1) / history.mask.sum(1).clamp(min=1), 2.0 * history.outgoing[:, 0]]


def _apart(events: Tensor, others: Tensor) -> Tensor:
    return torch.where((events >= 0) & (others >= 0), _log((events - others).abs()), -1)
