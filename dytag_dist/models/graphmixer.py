"""GraphMixer (Cong et al., 2023): an MLP-Mixer over a node's latest events, and its neighbours' mean."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.basic import TimeEncoder, take
from dytag_dist.models.layers.distinct import one_empty
from dytag_dist.models.layers.mixer import Mixer
from dytag_dist.models.layers.tokens import TokenInput, Tokens
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class GraphMixerSettings(ModelSettings):
    neighbors: PositiveInt = 20
    layers: PositiveInt = Field(2, description="Mixer layers.")
    feature_neighbors: PositiveInt = Field(2000, description="Latest neighbours whose features are averaged.")


@dataclass(frozen=True)
class Neighborhoods:
    features: Rows  # of every query's node, then of the queries' neighbours one after another
    starts: Tensor  # [queries], where each one's neighbours begin

    def encode(self) -> Tensor:
        """A node's own features plus the mean of its neighbours'."""
        own, neighbors = self.features.index.tensor_split([len(self.starts)])
        values = self.features.values
        return take(values, own) + F.embedding_bag(neighbors, values, self.starts, mode="mean")


@dataclass(frozen=True)
class GraphMixerPlan:
    links: Tokens  # [histories, slots]
    histories: Tensor  # [queries] into those
    neighborhoods: Neighborhoods | None


class GraphMixer(NodeModel):
    Settings = GraphMixerSettings
    bf16_from_dim = 64
    learning_rate = 1e-3

    def __init__(self, settings: GraphMixerSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        self.has_node_features = shape.node_width > 0
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.input = TokenInput([shape.event_width, settings.time_dim], settings.dim)
        self.mixer = Mixer(settings.neighbors, settings.dim, settings.layers, settings.dropout)
        self.output = nn.Linear(settings.dim + shape.node_width, settings.dim)

    def plan(self, graph: GraphView, queries: Queries) -> GraphMixerPlan:
        count = self.settings.neighbors
        history = graph.latest(queries.nodes, queries.times, count)
        kept, histories = one_empty(history.mask[:, 0])
        links = Tokens.of(graph, history, kept[:, None] * count + torch.arange(count), nodes=False)
        if not self.has_node_features:
            return GraphMixerPlan(links, histories, None)
        neighbors, starts = graph.stream.neighbors(
            queries.nodes, queries.times, self.settings.feature_neighbors
        )
        features = graph.node_features(torch.cat([queries.nodes, neighbors]))
        return GraphMixerPlan(links, histories, Neighborhoods(features, starts))

    def embed(self, queries: Queries, plan: GraphMixerPlan) -> Output:
        encoded = take(
            self.mixer(self.input(plan.links.parts(self.time))), plan.histories
        )  # the link encoder
        if plan.neighborhoods is not None:  # the node encoder
            encoded = torch.cat([encoded, plan.neighborhoods.encode()], dim=1)
        return Output(embeddings=self.output(encoded))
