"""Earlier events as tokens, whose parts are mapped once for each distinct value."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History
from dytag_dist.models.layers.basic import TimeEncoder, take, two_layers
from dytag_dist.models.layers.distinct import distinct
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


def with_itself(queries: Queries, history: History) -> History:
    """Puts each node in front of its history: at no event, and no time ago."""

    def first(value: Tensor | int, rest: Tensor) -> Tensor:
        return torch.cat([torch.as_tensor(value, dtype=rest.dtype).expand(len(rest))[:, None], rest], dim=1)

    return History(
        first(-1, history.events),
        first(queries.nodes, history.neighbors),
        first(False, history.outgoing),
        first(queries.times, history.times),
        first(0, history.gaps),
        first(True, history.mask),
    )


@dataclass(frozen=True)
class Tokens:
    """The parts of [neighbour's features ‖ event's features ‖ φ(Δt)]. All are zeros in an empty slot."""

    nodes: Rows | None
    events: Rows
    gaps: Rows  # -1 in an empty slot

    @classmethod
    def of(cls, graph: GraphView, history: History, slots: Tensor, *, nodes: bool = True) -> Self:
        """`slots` are flat positions in `history`, in the shape that the tokens shall have."""
        gaps, index = torch.where(history.mask, history.gaps, -1).take(slots).unique(return_inverse=True)
        return cls(
            graph.node_features(history.neighbors.take(slots)) if nodes else None,
            graph.event_features(history.events.take(slots)),
            Rows(index, gaps),
        )

    def parts(self, time: TimeEncoder) -> list[Rows]:
        """Those that have any width."""
        times = Rows(self.gaps.index, time(self.gaps.values) * (self.gaps.values >= 0)[:, None])
        return [part for part in (self.nodes, self.events, times) if part and part.values.shape[1]]


class TokenInput(nn.Module):
    """A linear map of parts side by side, as a sum of one map for each."""

    def __init__(self, widths: list[int], outputs: int) -> None:
        super().__init__()
        self.widths = [width for width in widths if width]
        self.linear = nn.Linear(sum(widths), outputs)

    def forward(self, parts: list[Rows]) -> Tensor:
        weights = self.linear.weight.split(self.widths, dim=1)
        first, *others = (
            take(F.linear(part.values, weight, None if number else self.linear.bias), part.index)
            for number, (part, weight) in enumerate(zip(parts, weights, strict=True))
        )
        return sum(others, first)


def count_rows(counts: Tensor) -> Rows:
    """[..., 2, kinds] counts of a node around each end of a pair, each distinct combination once."""
    positions, index = distinct(*counts.flatten(-2).unbind(-1))
    return Rows(index, counts.flatten(0, -3)[positions].float())


class CountEncoder(nn.Module):
    """One network reads a node's counts around each end of a pair, and its two outputs are summed."""

    def __init__(self, kinds: int, width: int) -> None:
        super().__init__()
        self.network = two_layers(kinds, width, width)

    def forward(self, counts: Rows) -> Rows:
        return Rows(counts.index, self.network(counts.values).sum(1))
