"""MPFA: an evolving and a raw perspective on each node's history, coupled.

What is stored is the input of each update, so that the pass which reads it trains W_evol, the GRU and W_raw.
"""

from dataclasses import replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import AttentionSettings, ModelShape, Output
from dytag_dist.models.layers.attention import QueryAttention, masked_softmax
from dytag_dist.models.layers.basic import take, two_layers
from dytag_dist.models.layers.recurrent import GatedUpdate, JoinedLinear
from dytag_dist.models.memory_model import MemoryModel, MemoryPlan, MemorySettings
from dytag_dist.store.features import Rows
from dytag_dist.store.memory import NodeRows
from dytag_dist.store.view import GraphView


class MPFASettings(MemorySettings, AttentionSettings):
    feedback_dim: PositiveInt = Field(64, description="Width of the feedback coefficients' hidden layer.")
    evolving: bool = Field(True, description="Use the evolving perspective.")
    raw: bool = Field(True, description="Use the raw perspective.")
    dynamic_update: bool = Field(True, description="Update the evolving information; else it stays zero.")

    @model_validator(mode="after")
    def _has_a_perspective(self) -> Self:
        if not (self.evolving or self.raw):
            raise ValueError("MPFA needs model.evolving or model.raw")
        return self

    def unread(self) -> list[str]:
        is_read = {"heads": self.evolving, "feedback_dim": self.raw, "aggregation": self.dynamic_update}
        return [f"model.{name}" for name, read in is_read.items() if not read]


class RawPerspective(nn.Module):
    """Feedback attention over the records of a node's events."""

    def __init__(self, settings: MPFASettings, event_width: int) -> None:
        super().__init__()
        dim, time_dim, hidden = settings.dim, settings.time_dim, settings.feedback_dim
        self.own_growth = nn.Linear(dim, hidden)
        self.neighbor_growth = nn.Linear(dim, hidden, bias=False)
        self.time_growth = nn.Linear(time_dim, hidden, bias=False)
        self.feedback = nn.Linear(hidden, 1)
        self.raw = nn.Linear(2 * dim + event_width + time_dim, dim, bias=False)
        self.transform = nn.Sequential(
            nn.Linear(dim + time_dim, (dim + 1) // 2), nn.Linear((dim + 1) // 2, dim)
        )

    def coefficients(self, vectors: Tensor, own: Tensor, times: Tensor, plan: MemoryPlan) -> Tensor:
        neighbors = take(self.neighbor_growth(vectors), plan.state.neighbors)
        growth = (self.own_growth(own)[:, None] + neighbors + self.time_growth(times)).relu_()  # Eq. 5
        return masked_softmax(torch.sigmoid(-self.feedback(growth))[..., 0], plan.history.mask)  # Eq. 6, 7

    def forward(self, coefficients: Tensor, record: list[Tensor], times: Tensor) -> Tensor:
        """Eq. 8. Every map is linear, so the records' parts come pooled."""
        raw = self.raw(torch.cat(record, dim=1))
        return self.transform(torch.cat([raw, (coefficients[:, None] @ times)[:, 0]], dim=1))


class MPFA(MemoryModel):
    """An event's record is [z ‖ Δt] of its source, then of its destination, and serves both directions."""

    Settings = MPFASettings
    reads_only_memory = True
    paddable = True
    settings: MPFASettings
    learning_rate = 1e-4

    def __init__(self, settings: MPFASettings, shape: ModelShape) -> None:
        dim, time_dim = settings.dim, settings.time_dim
        super().__init__(settings, shape, message_vectors=2, record=2 * (dim + 1) * settings.raw)
        if settings.dynamic_update:
            self.evolution = JoinedLinear(self.message_width, shape.event_width, dim)
            self.gates, self.gru = nn.Linear(dim, 3 * dim), GatedUpdate(dim, reads_memory=False)
        self.node_change = nn.Linear(dim + time_dim, dim)
        if settings.evolving:
            context = dim + shape.event_width + time_dim
            self.attention = QueryAttention(dim, context, dim, settings.heads, settings.dropout)
            self.evolving_view = nn.Linear(2 * dim, dim)
        if settings.raw:
            self.raw = RawPerspective(settings, shape.event_width)
            self.raw_view = nn.Linear(2 * dim, dim)
        self.coupling = two_layers((1 + settings.evolving + settings.raw) * dim, dim, dim, settings.dropout)

    def plan(self, graph: GraphView, queries: Queries) -> MemoryPlan:
        plan = super().plan(graph, queries)
        return replace(plan, records=graph.records(plan.history.events)) if self.settings.raw else plan

    def update(self, rows: NodeRows) -> Tensor:
        if not self.settings.dynamic_update:
            return rows.memory
        return self.gru(self.gates(self.evolution(rows.message, rows.event)), rows.memory)  # Eq. 1

    def embed(self, queries: Queries, plan: MemoryPlan) -> Output:
        memory, age = self.memory(plan), plan.state.age
        vectors = self.with_features(memory, plan)
        own, times = take(vectors, plan.state.own), self.time(plan.history.gaps)
        views, details = [self.node_change(torch.cat([own, self.time(age)], dim=1))], {}  # Eq. 9
        if self.settings.evolving:  # Eq. 2, 3, 10; the query's φ(0) is a constant, which its bias holds
            evolving, weights = self.attention(own, self.context(vectors, times, plan), plan.history.mask)
            views.append(self.evolving_view(torch.cat([own, evolving], dim=1)))
            details["evolving_attention"] = weights.mean(1)
        if plan.records is not None:  # Eq. 4 to 8, 11
            details["raw_attention"] = coefficients = self.raw.coefficients(vectors, own, times, plan)
            raw = self.raw(coefficients, self._pooled_record(coefficients, plan.records, plan), times)
            views.append(self.raw_view(torch.cat([own, raw], dim=1)))
        embeddings = self.coupling(torch.cat(views, dim=1))  # Eq. 12
        writes = self.writes(queries, plan, memory, [embeddings], [embeddings])
        if plan.records is not None:
            halves = take(torch.cat([embeddings.detach(), age[:, None]], dim=1), queries.true_ends()[0])
            writes = replace(writes, record=torch.cat(halves.chunk(2), dim=1))
        return Output(embeddings=embeddings, writes=writes, details=details)

    def _pooled_record(self, coefficients: Tensor, records: Rows, plan: MemoryPlan) -> list[Tensor]:
        """Over the history: the partner's embedding, the event, the node's own embedding, and φ of its Δt."""
        pool = partial(F.embedding_bag, mode="sum", per_sample_weights=coefficients.float())
        halves, events = records.values.view(2 * len(records.values), -1), plan.event_features
        own = 2 * records.index + ~plan.history.outgoing
        return [
            pool(own ^ 1, halves)[:, :-1],
            *([pool(events.index, events.values)] if events.values.shape[1] else []),
            pool(own, halves)[:, :-1],
            (coefficients[:, None] @ self.time(halves[:, -1][own]))[:, 0],
        ]
