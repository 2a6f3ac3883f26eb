"""DyGFormer (Yu et al., 2023): one transformer over both ends' histories, with neighbour co-occurrence."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import AttentionSettings, ModelShape, Output
from dytag_dist.models.joint_model import JointModel, Pairs
from dytag_dist.models.layers.basic import TimeEncoder, take
from dytag_dist.models.layers.distinct import occurrences
from dytag_dist.models.layers.ragged import Ragged
from dytag_dist.models.layers.tokens import CountEncoder, Tokens, count_rows, with_itself
from dytag_dist.models.layers.transformer import PreNormEncoder, pack
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class DyGFormerSettings(AttentionSettings):
    split_by_heads = ("channel_dim",)
    neighbors: PositiveInt = 31
    layers: PositiveInt = Field(2, description="Transformer layers.")
    channel_dim: PositiveInt = Field(50, description="Width of each channel of a token.")
    patch: PositiveInt = Field(
        1, description="Slots a token; `neighbors` is rounded up to fill the last one."
    )


@dataclass(frozen=True)
class DyGFormerPlan:
    pairs: Pairs
    sequences: Ragged  # for each pair, the patches of both ends
    tokens: Tokens  # [patches, slots a patch]
    counts: Rows  # the same shape: how often each neighbour occurs in the two ends' sequences
    ends: Tensor  # [patches, 2]: 1 under the end that a real patch belongs to


class DyGFormer(JointModel):
    Settings = DyGFormerSettings
    bf16_from_dim = 64
    search_space: ClassVar[dict[str, Any]] = {
        **JointModel.search_space,
        "model.neighbors": [15, 31, 47],
        "model.channel_dim": [24, 50],
    }

    def __init__(self, settings: DyGFormerSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        channel, patch = settings.channel_dim, settings.patch
        widths = [shape.node_width, shape.event_width, settings.time_dim, channel]
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.co_occurrence = CountEncoder(1, channel)
        self.channels = nn.ModuleList(nn.Linear(patch * width, channel) for width in widths if width)
        width = len(self.channels) * channel
        self.encoder = PreNormEncoder(width, settings.layers, settings.heads, settings.dropout)
        self.output = nn.Linear(width, settings.dim)

    def plan(self, graph: GraphView, queries: Queries) -> DyGFormerPlan:
        patch = self.settings.patch
        patches = self.settings.neighbors // patch + 1
        history = with_itself(queries, graph.latest(queries.nodes, queries.times, patches * patch - 1))
        pairs = Pairs.of(queries)
        nodes = history.neighbors[pairs.ends]  # [pairs, 2, slots]
        counts = torch.stack([occurrences(nodes.flatten(1), end) for end in nodes.unbind(1)], dim=2)
        sequences = pack(nodes[..., ::patch].flatten(1) >= 0, graph.device)
        chosen = sequences.tokens
        return DyGFormerPlan(
            pairs,
            sequences,
            Tokens.of(graph, history, pairs.slots(patches * patch).view(-1, patch)[chosen]),
            count_rows(counts.view(-1, patch, 2, 1)[chosen]),
            (chosen[:, None] // patches % 2 == torch.arange(2)) * sequences.counts[:, None],
        )

    def forward(self, queries: Queries, plan: DyGFormerPlan) -> Output:
        parts = [*plan.tokens.parts(self.time), self.co_occurrence(plan.counts)]
        tokens = torch.cat([_patched(*channel) for channel in zip(self.channels, parts, strict=True)], dim=1)
        return self.decode(self.output(self.encoder(tokens, plan.sequences, plan.ends)), plan.pairs)


def _patched(linear: nn.Module, part: Rows) -> Tensor:
    """A map of each patch's slots side by side; of each distinct row, where a patch is one slot."""
    if part.index.shape[1] == 1:
        return take(linear(part.values), part.index[:, 0])
    return linear(take(part.values, part.index).flatten(1))
