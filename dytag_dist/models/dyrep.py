"""DyRep (Trivedi et al., 2019): RNN memory whose messages carry the partner's neighbourhood."""

from torch import Tensor

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelShape, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.recurrent import PlainUpdate
from dytag_dist.models.memory_model import MemoryModel, MemoryPlan, MemorySettings
from dytag_dist.store.memory import NodeRows


class DyRep(MemoryModel):
    Settings = MemorySettings
    reads_only_memory = True
    paddable = True

    def __init__(self, settings: MemorySettings, shape: ModelShape) -> None:
        super().__init__(settings, shape, message_vectors=2)
        self.rnn = PlainUpdate(settings.dim, self.message_width, shape.event_width)
        self.dropout = Dropout(settings.dropout)

    def update(self, rows: NodeRows) -> Tensor:
        return self.rnn(rows.memory, rows.message, rows.event)

    def embed(self, queries: Queries, plan: MemoryPlan) -> Output:
        memory = self.memory(plan)
        # A neighbour weighs as often as it was met. Stored messages pass no gradient, so learned attention
        # here would never train; the neighbourhood's map is part of the RNN instead.
        mask = plan.history.mask.float()
        shares = mask / mask.sum(1, keepdim=True).clamp(min=1)
        neighborhood = (shares[:, None] @ take(memory.detach(), plan.state.neighbors))[:, 0]
        writes = self.writes(queries, plan, memory, [], [take(memory, plan.state.own), neighborhood])
        own = take(self.with_features(memory, plan), plan.state.own)
        return Output(embeddings=self.dropout(own), writes=writes)
