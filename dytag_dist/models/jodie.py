"""JODIE (Kumar et al., 2019): RNN memory, projected forward by the time since its last update."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelShape, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.recurrent import PlainUpdate
from dytag_dist.models.memory_model import MemoryModel, MemoryPlan, MemorySettings
from dytag_dist.store.memory import NodeRows


class JODIESettings(MemorySettings):
    def unread(self) -> list[str]:
        return ["model.neighbors"]


class JODIE(MemoryModel):
    Settings = JODIESettings
    bf16_from_dim = 512
    reads_only_memory = True
    paddable = True
    search_space: ClassVar[dict[str, Any]] = {
        key: values for key, values in MemoryModel.search_space.items() if key != "model.neighbors"
    }

    def __init__(self, settings: JODIESettings, shape: ModelShape) -> None:
        super().__init__(settings, shape, message_vectors=1)
        self.rnn = PlainUpdate(settings.dim, self.message_width, shape.event_width)
        self.drift = nn.Parameter(torch.randn(settings.dim))
        self.dropout = Dropout(settings.dropout)
        self.longest = math.log1p(shape.time.span)

    def neighbors_needed(self, queries: Queries) -> int:
        return 0

    def update(self, rows: NodeRows) -> Tensor:
        return self.rnn(rows.memory, rows.message, rows.event)

    def embed(self, queries: Queries, plan: MemoryPlan) -> Output:
        memory = self.memory(plan)
        elapsed = plan.state.age.log1p()[:, None] / self.longest  # gaps span many orders of magnitude
        own = take(self.with_features(memory, plan), plan.state.own)
        writes = self.writes(queries, plan, memory, [], [take(memory, plan.state.own)])
        return Output(embeddings=own * (1 + self.dropout(elapsed * self.drift)), writes=writes)
