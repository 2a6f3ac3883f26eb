"""TGN (Rossi et al., 2020): GRU memory, read through one layer of temporal attention."""

import torch
from torch import Tensor

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import AttentionSettings, ModelShape, Output
from dytag_dist.models.layers.attention import QueryAttention
from dytag_dist.models.layers.basic import take, two_layers
from dytag_dist.models.layers.recurrent import GatedUpdate, JoinedLinear
from dytag_dist.models.memory_model import MemoryModel, MemoryPlan, MemorySettings
from dytag_dist.store.memory import NodeRows


class TGNSettings(MemorySettings, AttentionSettings):
    pass


class TGN(MemoryModel):
    Settings = TGNSettings
    reads_only_memory = True
    paddable = True

    def __init__(self, settings: TGNSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape, message_vectors=1)
        dim = settings.dim
        self.gates = JoinedLinear(self.message_width, shape.event_width, 3 * dim)
        self.gru = GatedUpdate(dim, reads_memory=True)
        context = dim + shape.event_width + settings.time_dim
        self.attention = QueryAttention(dim, context, dim, settings.heads, settings.dropout)
        self.merge = two_layers(2 * dim, dim, dim)

    def neighbors_needed(self, queries: Queries) -> int:
        return self.settings.neighbors if queries.scored else 0

    def update(self, rows: NodeRows) -> Tensor:
        return self.gru(self.gates(rows.message, rows.event), rows.memory)

    def embed(self, queries: Queries, plan: MemoryPlan) -> Output:
        memory = self.memory(plan)
        output = Output(writes=self.writes(queries, plan, memory, [], [take(memory, plan.state.own)]))
        if queries.scored:
            vectors = self.with_features(memory, plan)
            own = take(vectors, plan.state.own)
            context = self.context(vectors, self.time(plan.history.gaps), plan)
            attended, _ = self.attention(own, context, plan.history.mask)
            output.embeddings = self.merge(torch.cat([own, attended], dim=1))
        return output
