"""TCL (Wang et al., 2021): two streams of earlier events, which attend to themselves and to each other."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import AttentionSettings, ModelShape, Output
from dytag_dist.models.joint_model import JointModel, Pairs
from dytag_dist.models.layers.basic import TimeEncoder, take
from dytag_dist.models.layers.ragged import Ragged
from dytag_dist.models.layers.tokens import TokenInput, Tokens, with_itself
from dytag_dist.models.layers.transformer import PostNormLayer, pack, places
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class TCLSettings(AttentionSettings):
    neighbors: PositiveInt = 20
    layers: PositiveInt = Field(2, description="Rounds of self-attention and cross-attention.")


@dataclass(frozen=True)
class TCLPlan:
    pairs: Pairs
    alone: Ragged  # a sequence for each query: its node, then its latest events
    tokens: Tokens  # of `alone`
    together: Ragged  # a sequence for each pair: both ends' tokens
    sources: Tensor  # for each token of `together`, its token of `alone`
    places: Tensor  # [pairs, 2, slots] into `together`
    mask: Tensor  # [pairs, 2, slots]


class BalancedInput(TokenInput):
    """Each part starts with the scale of a map of its own, and feature vectors enter at length 1.

    Otherwise the hundreds of inputs of a text outgrow φ(Δt) in a few steps, and the norms then erase time.
    """

    def __init__(self, widths: list[int], outputs: int) -> None:
        super().__init__(widths, outputs)
        for weight in self.linear.weight.detach().split(self.widths, dim=1):
            weight *= (sum(widths) / weight.shape[1]) ** 0.5

    def forward(self, parts: list[Rows]) -> Tensor:
        shrunk = [Rows(part.index, part.values * part.values.shape[1] ** -0.5) for part in parts[:-1]]
        return super().forward([*shrunk, parts[-1]])


class TCL(JointModel):
    Settings = TCLSettings
    bf16_from_dim = 64

    def __init__(self, settings: TCLSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim = settings.dim
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.input = BalancedInput([shape.node_width, shape.event_width, settings.time_dim], dim)
        self.depth = nn.Parameter(torch.randn(1 + settings.neighbors, dim) * dim**-0.5)
        self.layers: Any = nn.ModuleList(
            PostNormLayer(dim, settings.heads, settings.dropout) for _ in range(settings.layers)
        )
        self.output = nn.Linear(dim, dim)

    def plan(self, graph: GraphView, queries: Queries) -> TCLPlan:
        history = with_itself(queries, graph.latest(queries.nodes, queries.times, self.settings.neighbors))
        pairs = Pairs.of(queries)
        mask = history.mask[pairs.ends]
        alone, together = pack(history.mask, graph.device), pack(mask.flatten(1), graph.device)
        sources = places(alone, history.mask.shape)[pairs.ends].take(together.tokens)
        tokens = Tokens.of(graph, history, alone.tokens)
        return TCLPlan(pairs, alone, tokens, together, sources, places(together, mask.shape), mask)

    def forward(self, queries: Queries, plan: TCLPlan) -> Output:
        slots, together = len(self.depth), plan.together
        tokens = self.input(plan.tokens.parts(self.time)) + take(self.depth, plan.alone.tokens % slots)
        # The first self-attention has not met the other end yet, so it runs once for each query.
        tokens = take(self.layers[0].within(tokens, plan.alone), plan.sources)
        same = [ends[:, :, None] == ends[:, None] for ends in together.groups(together.tokens // slots % 2)]
        for crossing, following in zip(self.layers, self.layers[1:], strict=False):
            tokens = crossing.within(tokens, together, [~group for group in same])
            tokens = following.within(tokens, together, same)
        # Of the last cross-attention, only each end's own token is read.
        own, other = (
            take(tokens, plan.places[..., 0].flatten()),
            take(tokens, plan.places.flip(1).flatten(0, 1)),
        )
        own = self.layers[-1](own, other, plan.mask.flip(1).flatten(0, 1))
        return self.decode(self.output(own).unflatten(0, (-1, 2)), plan.pairs)
