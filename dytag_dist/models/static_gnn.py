"""What GAT and GraphSAGE share: sampled neighbourhoods in the training period's graph, without its times."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.basic import take
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class StaticSettings(ModelSettings):
    layers: PositiveInt = Field(2, description="Hops.")

    def unread(self) -> list[str]:
        return ["model.time_dim"]


@dataclass(frozen=True)
class StaticHop:
    slots: Tensor  # [nodes, 1 + neighbours] into the next hop's nodes; the node itself is first
    mask: Tensor  # [nodes, neighbours]
    events: Rows


@dataclass(frozen=True)
class StaticPlan:
    own: Tensor  # [queries] into the first hop's nodes
    hops: list[StaticHop]
    features: Rows  # of the nodes that the last hop reaches
    degrees: Tensor


class StaticGNN(NodeModel):
    """A node has one embedding for all times. Its inputs are its features and its log degree."""

    # Built from the settings. From [nodes, dim] vectors, their messages and a mask, to [nodes, dim].
    Layer: ClassVar[type[nn.Module]]
    static = True
    learning_rate = 1e-3
    bf16_from_dim = 256

    def __init__(self, settings: StaticSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim = settings.dim
        self.node_input = nn.Linear(1 + shape.node_width, dim)
        self.event_input = nn.Linear(shape.event_width, dim, bias=False) if shape.event_width else None
        self.layers = nn.ModuleList(self.Layer(settings) for _ in range(settings.layers))
        self.dropout = Dropout(settings.dropout)

    def plan(self, graph: GraphView, queries: Queries) -> StaticPlan:
        end = queries.times.new_tensor([graph.stream.scale.end])
        (nodes, own), hops = queries.nodes.unique(return_inverse=True), []
        for layer in range(self.settings.layers):
            history = graph.uniform(nodes, end.expand(len(nodes)), self.settings.neighbors, salt=layer)
            nodes, slots = torch.cat([nodes[:, None], history.neighbors], dim=1).unique(return_inverse=True)
            hops.append(StaticHop(slots, history.mask, graph.event_features(history.events)))
        first, last = graph.stream.index.span(nodes, graph.stream.cuts(end))
        return StaticPlan(own, hops, graph.node_features(nodes), (last - first).log1p())

    def embed(self, queries: Queries, plan: StaticPlan) -> Output:
        features = take(plan.features.values, plan.features.index)
        vectors = self.node_input(torch.cat([plan.degrees[:, None], features], dim=1))
        for layer, hop in zip(self.layers, reversed(plan.hops), strict=True):
            vectors = self.dropout(vectors)
            messages = take(vectors, hop.slots[:, 1:])
            if self.event_input is not None:
                messages = messages + take(self.event_input(hop.events.values), hop.events.index)
            vectors = layer(take(vectors, hop.slots[:, 0]), messages, hop.mask)
        return Output(embeddings=take(vectors, plan.own))
