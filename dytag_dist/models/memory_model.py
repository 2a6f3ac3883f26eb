"""What the models with node memory share: reading it, and writing a message for each end of an event."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel
from dytag_dist.models.layers.basic import TimeEncoder, take, with_zero_row
from dytag_dist.store.features import Rows
from dytag_dist.store.memory import NodeRows, Update
from dytag_dist.store.state import StateLayout
from dytag_dist.store.view import GraphView, NodeState
from dytag_dist.store.writes import Writes


class MemorySettings(ModelSettings):
    window: PositiveInt | None = Field(
        None, description="W: memory advances after this many events; else after `train.batch_size`."
    )
    aggregation: Literal["last", "mean"] = Field("last", description="Of a node's messages in one window.")


@dataclass(frozen=True)
class MemoryPlan:
    history: History
    state: NodeState
    node_features: Rows  # of `state.nodes`
    event_features: Rows  # of `history.events`
    records: Rows | None = None


class MemoryModel(NodeModel):
    """A message is some vectors of `dim` floats, then φ of the time since the node was last written."""

    learning_rate = 3e-4
    largest_batch = 4096
    bf16_from_dim = 256
    reads_only_memory: ClassVar[bool] = False  # True if it reads rows through `memory` alone

    def __init__(
        self, settings: MemorySettings, shape: ModelShape, message_vectors: int, record: int = 0
    ) -> None:
        super().__init__(settings, shape)
        self.message_width = message_vectors * settings.dim + settings.time_dim
        self.state = StateLayout(
            settings.window, settings.dim, self.message_width, record, settings.aggregation
        )
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.node_input = nn.Linear(shape.node_width, settings.dim, bias=False) if shape.node_width else None

    def neighbors_needed(self, queries: Queries) -> int:
        return self.settings.neighbors

    def update(self, rows: NodeRows) -> Tensor:
        """Each row's memory with its pending message applied."""
        raise NotImplementedError

    @property
    def message_update(self) -> Update | None:
        return self.update if self.reads_only_memory else None

    def plan(self, graph: GraphView, queries: Queries) -> MemoryPlan:
        history = graph.latest(queries.nodes, queries.times, self.neighbors_needed(queries))
        state = graph.node_state(queries, history.neighbors)
        return MemoryPlan(
            history, state, graph.node_features(state.nodes), graph.event_features(history.events)
        )

    def memory(self, plan: MemoryPlan) -> Tensor:
        """The present memory of `plan.state.nodes`."""
        rows = plan.state.rows
        return take(with_zero_row(rows.memory if rows.applied else self.update(rows)), rows.slots)

    def with_features(self, vectors: Tensor, plan: MemoryPlan) -> Tensor:
        """Adds each node's text or features to a vector for each of `plan.state.nodes`."""
        if self.node_input is None:
            return vectors
        return vectors + take(self.node_input(plan.node_features.values), plan.node_features.index)

    def context(self, vectors: Tensor, times: Tensor, plan: MemoryPlan) -> list[Tensor | Rows]:
        """[neighbour's vector ‖ event features ‖ φ(Δt)] for each slot of the history, in parts."""
        events = [plan.event_features] if plan.event_features.values.shape[1] else []
        return [Rows(plan.state.neighbors, vectors), *events, times]

    @torch.no_grad()
    def writes(
        self, queries: Queries, plan: MemoryPlan, memory: Tensor, own: list[Tensor], partner: list[Tensor]
    ) -> Writes:
        """Messages of [`own` ‖ `partner` ‖ φ(Δt)], from vectors that each have a row for every query."""
        ends, others = queries.true_ends()
        parts = [take(vector, ends) for vector in own] + [take(vector, others) for vector in partner]
        message = torch.cat([*parts, self.time(plan.state.age[ends])], dim=1)
        return Writes(take(memory, plan.state.own[ends]), message)
