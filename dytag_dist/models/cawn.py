"""CAWN (Wang et al., 2021): walks back in time from both ends, whose nodes are known only by their counts."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History
from dytag_dist.models.base import ModelSettings, ModelShape, Output
from dytag_dist.models.joint_model import JointModel, Pairs
from dytag_dist.models.layers.basic import TimeEncoder, take
from dytag_dist.models.layers.distinct import occurrences
from dytag_dist.models.layers.ragged import Ragged
from dytag_dist.models.layers.tokens import CountEncoder, TokenInput, Tokens, count_rows, with_itself
from dytag_dist.models.layers.transformer import PostNormLayer, pack
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class CAWNSettings(ModelSettings):
    neighbors: PositiveInt = Field(32, description="Walks from each end.")
    walk_length: int = Field(1, ge=1, le=4, description="Steps of a walk.")
    heads: PositiveInt = Field(8, description="Heads of the attention among an end's walks.")
    recency: NonNegativeFloat = Field(
        4.0, description="α: a step picks an event with weight exp(-α · its age in training periods)."
    )
    horizon: PositiveInt = Field(256, description="A step picks among this many of a node's latest events.")


@dataclass(frozen=True)
class Step:
    tokens: Tokens
    positions: Rows  # how often the walks of each end are at the step's node, after 0, 1, ... steps
    taken: Tensor  # False once a walk has run out of earlier events


@dataclass(frozen=True)
class CAWNPlan:
    pairs: Pairs
    walks: Ragged  # the distinct ones of each end of each pair
    start: Step  # [pairs * 2]
    steps: list[Step]  # [walks] each


class CAWN(JointModel):
    Settings = CAWNSettings
    bf16_from_dim = 64
    search_space: ClassVar[dict[str, Any]] = {
        **JointModel.search_space,
        "model.neighbors": [16, 32, 64],
        "model.recency": {"low": 1.0, "high": 100.0, "log": True},
    }

    def __init__(self, settings: CAWNSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim, width = settings.dim, -(-settings.dim // settings.heads) * settings.heads
        self.rate = settings.recency / shape.time.span
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.position = CountEncoder(1 + settings.walk_length, dim)
        self.gates = TokenInput([shape.node_width, shape.event_width, settings.time_dim, dim], 4 * width)
        self.recurrent = nn.Linear(width, 4 * width, bias=False)
        self.attention = PostNormLayer(width, settings.heads, settings.dropout)
        self.output = nn.Linear(width, dim)

    def walk(self, graph: GraphView, queries: Queries) -> list[History]:
        """One [queries, walks] history for each step."""
        count, bias = self.settings.neighbors, (self.rate, self.settings.horizon)
        steps = [graph.recent(queries.nodes, queries.times, count, *bias)]
        for number in range(1, self.settings.walk_length):
            salts = number * count + torch.arange(count).repeat(len(queries.nodes))
            step = graph.recent(steps[-1].neighbors.flatten(), steps[-1].times.flatten(), 1, *bias, salts)
            steps.append(replace(step, **{name: value.view(-1, count) for name, value in vars(step).items()}))
        return steps

    def plan(self, graph: GraphView, queries: Queries) -> CAWNPlan:
        pairs, steps, count = Pairs.of(queries), self.walk(graph, queries), self.settings.neighbors
        events = torch.stack([step.events for step in steps], dim=2)
        first_alike = (events[:, :, None] == events[:, None]).all(3).byte().argmax(2)[pairs.ends.flatten()]
        walks = pack(torch.ones_like(first_alike, dtype=torch.bool), graph.device, first_alike)
        visited = [queries.nodes[pairs.ends, None], *(step.neighbors[pairs.ends] for step in steps)]

        def planned(history: History, slots: Tensor, nodes: Tensor, chosen: Tensor) -> Step:
            positions = count_rows(_positions(nodes, visited)[chosen])
            return Step(Tokens.of(graph, history, slots.take(chosen)), positions, nodes.take(chosen) >= 0)

        itself = with_itself(queries, graph.latest(queries.nodes, queries.times, 0))
        start = planned(itself, pairs.ends, visited[0], torch.arange(pairs.ends.numel()))
        later = zip(steps, visited[1:], strict=True)
        return CAWNPlan(
            pairs, walks, start, [planned(s, pairs.slots(count), at, walks.tokens) for s, at in later]
        )

    def forward(self, queries: Queries, plan: CAWNPlan) -> Output:
        # All walks of an end start alike, so the LSTM takes that step once.
        hidden, cell = _lstm(self._gates(plan.start), 0)
        origins = plan.walks.tokens // self.settings.neighbors
        recalled, hidden, cell = (take(state, origins) for state in (self.recurrent(hidden), hidden, cell))
        for number, step in enumerate(plan.steps):
            moved, cell = _lstm(self._gates(step) + (self.recurrent(hidden) if number else recalled), cell)
            hidden = torch.where(step.taken[:, None], moved, hidden)
        ends = take(plan.walks.means(self.attention.within(hidden, plan.walks)), plan.walks.slots)
        return self.decode(self.output(ends.view(len(plan.pairs.ends), 2, -1)), plan.pairs)

    def _gates(self, step: Step) -> Tensor:
        return self.gates([*step.tokens.parts(self.time), self.position(step.positions)])


def _positions(nodes: Tensor, visited: list[Tensor]) -> Tensor:
    """[nodes, 2, steps]: the share of each end's walks that is at each of [pairs, 2, ·] nodes, by step."""
    shares = [
        torch.stack([occurrences(nodes.flatten(1), end) for end in at.unbind(1)], dim=2) / at.shape[2]
        for at in visited
    ]
    return torch.stack(shares, dim=3).flatten(0, 1)


def _lstm(gates: Tensor, cell: Tensor | int) -> tuple[Tensor, Tensor]:
    admit, keep, candidate, show = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell
