"""MoMent: textual, temporal and structural tokens for each node, fused and aligned.

The paper's text and time encoders attend across the nodes of a batch, which lets a model tell a batch of true
pairs from a batch of false ones. Here each attends over the node's own earlier events instead.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from dytag_dist.config import Config
from dytag_dist.errors import ConfigError
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.lookups import unique
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import AttentionSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.attention import QueryBlock
from dytag_dist.models.layers.basic import TimeEncoder, take, two_layers
from dytag_dist.models.layers.history_encoder import HistoryEncoder
from dytag_dist.models.layers.packed import PackedSequences
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class MoMentSettings(AttentionSettings):
    split_by_heads = ("dim", "token_dim")
    dim: PositiveInt = 128
    neighbors: PositiveInt = 20
    token_dim: PositiveInt = Field(64, description="Width of the text and time tokens.")
    hidden: PositiveInt = Field(128, description="Width of the encoders' feed-forward layers.")
    alpha: NonNegativeFloat = Field(0.2, description="α, the weight of the alignment losses.")
    time_window: PositiveFloat | None = Field(
        None, description="ι, in the dataset's time unit; else all of the sampled history."
    )
    temporal: bool = Field(True, description="Use the temporal modality.")
    textual: bool = Field(True, description="Use the textual modality, if nodes have text or features.")
    align_distributions: bool = Field(True, description="Use the distribution-level loss.")
    align_instances: bool = Field(True, description="Use the instance-level loss.")
    batch_attention: bool = Field(
        False, description="Attend across the batch, as published. Leaks the label."
    )

    def unread(self) -> list[str]:
        either, both = self.temporal or self.textual, self.temporal and self.textual
        is_read = {
            "token_dim": either,
            "alpha": (both and self.align_distributions) or (either and self.align_instances),
            "time_window": self.temporal,
            "align_distributions": both and self.alpha > 0,
            "align_instances": either and self.alpha > 0,
            "batch_attention": either,
        }
        return [f"model.{name}" for name, read in is_read.items() if not read]

    def check(self, config: Config) -> None:
        if self.batch_attention and (config.rules.causal or config.cluster.workers > 1):
            raise ConfigError(
                "model.batch_attention leaks the label; it needs protocol=published and one worker"
            )


@dataclass(frozen=True)
class MoMentPlan:
    event_features: Rows
    sequences: PackedSequences  # of (event features, gap) tokens
    gaps: Tensor  # distinct
    gap_slots: Tensor  # [queries, neighbours] into `gaps`
    in_window: Tensor  # [queries, neighbours]
    texts: Rows | None  # [queries, 1 + neighbours]: the node's own, then its neighbours'
    has_text: Tensor  # which of those slots are real
    batch_bias: Tensor | None  # [queries, queries], for attention across the batch
    query_keys: Tensor  # for dropout


class MoMent(NodeModel):
    Settings = MoMentSettings
    bf16_from_dim = 768
    settings: MoMentSettings
    learning_rate = 1e-3
    largest_batch = 4096
    keyed_dropout = True
    paddable = True
    penalty_name = "alignment loss"
    search_space: ClassVar[dict[str, Any]] = {
        "model.alpha": {"low": 0.1, "high": 0.5},
        **NodeModel.search_space,
    }

    def __init__(self, settings: MoMentSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim, small, time_dim = settings.dim, settings.token_dim, settings.time_dim
        layer = (settings.hidden, settings.heads, settings.dropout)
        self.independent = not settings.batch_attention
        self.textual = settings.textual and shape.node_width > 0
        self.time_window = (settings.time_window or torch.inf) / shape.time.unit
        self.time = TimeEncoder(time_dim, shape.time)
        self.structure = HistoryEncoder(shape.event_width, time_dim, dim, *layer)
        if self.textual:
            self.text_input, self.text_encoder = (
                two_layers(shape.node_width, small, small),
                QueryBlock(small, *layer),
            )
        if settings.temporal:
            self.time_input, self.time_encoder = two_layers(time_dim, small, small), QueryBlock(small, *layer)
            self.gamma = nn.Parameter(torch.ones(1))
        if self.textual or settings.temporal:
            self.fusion = two_layers(small, small, dim)
            self.beta = nn.Parameter(torch.ones(1))

    @classmethod
    def can_pad(cls, settings: MoMentSettings) -> bool:
        return super().can_pad(settings) and not settings.batch_attention

    def plan(self, graph: GraphView, queries: Queries) -> MoMentPlan:
        history = graph.latest(queries.nodes, queries.times, self.settings.neighbors)
        features = graph.event_features(history.events)
        gaps, gap_slots = unique(history.gaps)
        nodes = torch.cat([queries.nodes[:, None], history.neighbors], dim=1)
        return MoMentPlan(
            features,
            PackedSequences.of(features.index, gap_slots, history.mask),
            gaps,
            gap_slots,
            in_window=history.mask & (history.gaps < self.time_window),
            texts=graph.node_features(nodes) if self.textual else None,
            has_text=nodes >= 0,
            batch_bias=None if self.independent else _same_column_bias(queries),
            query_keys=query_keys(graph, queries),
        )

    def embed(self, queries: Queries, plan: MoMentPlan) -> Output:
        times = self.time(plan.gaps)
        # Eq. 4, 5
        structural = self.structure(plan.event_features.values, times, plan.sequences, plan.query_keys)
        output = Output(embeddings=structural, details={"structural": structural})
        tokens, internal = output.details, []
        if plan.texts is not None:  # Eq. 1
            texts = take(self.text_input(plan.texts.values), plan.texts.index)
            tokens["textual"] = _encode(self.text_encoder, texts[:, 0], texts, plan.has_text, plan)
            internal.append(tokens["textual"])
        if self.settings.temporal:  # Eq. 2, 3: empty slots count as zeros, so the mean also tells the density
            moments = take(self.time_input(times), plan.gap_slots)
            density = (plan.in_window[:, None].to(moments.dtype) @ moments)[:, 0] / moments.shape[1]
            tokens["temporal"] = _encode(self.time_encoder, density, moments, plan.in_window, plan)
            internal.append(self.gamma * tokens["temporal"])
        if not internal:
            return output
        tokens["fused"] = fused = self.fusion(torch.stack(internal).sum(0))  # Eq. 6
        output.embeddings = structural + self.beta * fused
        if self.settings.align_distributions and len(internal) == 2:
            output.statistics["drift"] = tokens["temporal"] - tokens["textual"]
        if self.settings.align_instances:
            output.statistics["cosine"] = F.cosine_similarity(fused, structural)
        return output

    def penalties(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        terms = {}
        if "drift" in means:
            terms["distribution"] = means["drift"].square().sum()  # Eq. 9
        if "cosine" in means:
            terms["instance"] = 1 - means["cosine"]  # Eq. 10
        return {name: self.settings.alpha * term for name, term in terms.items()}  # Eq. 11


def query_keys(graph: GraphView, queries: Queries) -> Tensor:
    """A random number for each (node, time), the same in every batch and on every worker."""
    return keyed_integers(queries.nodes, graph.stream.cuts(queries.times))


def _encode(block: QueryBlock, token: Tensor, context: Tensor, mask: Tensor, plan: MoMentPlan) -> Tensor:
    if plan.batch_bias is not None:
        return block.across(token, plan.batch_bias)
    return block(token, context, mask, plan.query_keys)


def _same_column_bias(queries: Queries) -> Tensor:
    """The true pairs are one batch and the false pairs another; a node counts as often as it occurs."""
    column = torch.empty_like(queries.nodes)
    for ends in (queries.src.queries, queries.dst.queries):
        column[ends] = torch.arange(ends.shape[1])
    return (queries.counts * (column[:, None] == column)).log()
