"""What the models share that pass messages from a node's earlier neighbours, over several hops."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.basic import TimeEncoder, take
from dytag_dist.models.layers.distinct import distinct
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView

_RUN_ROWS = 512


class HopSettings(ModelSettings):
    layers: int = Field(2, ge=1, le=3, description="Hops of message passing.")


@dataclass(frozen=True)
class Hop:
    """The distinct (node, time) that one layer embeds, shortest histories first."""

    reads: Tensor  # [rows, 1 + slots] into the layer's input: the node itself, then its neighbours
    events: Rows
    gaps: Tensor
    mask: Tensor
    runs: list[tuple[slice, int]]  # consecutive rows, and the slots that hold all their events
    places: Tensor  # the row of each (node, time) that was asked for


@dataclass(frozen=True)
class HopPlan:
    node_features: Rows
    hops: list[Hop]  # the farthest first


class HopModel(NodeModel):
    """A layer takes a node's vector, its [neighbour ‖ event ‖ φ(Δt)] context in parts, and a mask."""

    Settings: ClassVar[type[ModelSettings]] = HopSettings
    Layer: ClassVar[type[nn.Module]]  # built from the settings and the context's width
    learning_rate = 1e-3

    def __init__(self, settings: Any, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim, own_width = settings.dim, shape.event_width + settings.time_dim
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.blank = nn.Parameter(torch.randn(dim) * dim**-0.5)  # the input of a node without features
        self.node_input = nn.Linear(shape.node_width, dim, bias=False) if shape.node_width else None
        self.layers = nn.ModuleList(
            self.Layer(settings, own_width + dim * self._neighbors_differ(number))
            for number in range(settings.layers)
        )

    def plan(self, graph: GraphView, queries: Queries) -> HopPlan:
        nodes, times = queries.nodes, queries.times
        hops: list[Hop] = []
        for number in reversed(range(len(self.layers))):
            history = graph.latest(nodes, times, self.settings.neighbors)
            lengths, order = history.mask.sum(1).sort(stable=True)
            # An empty slot repeats the node itself, and so adds nothing to embed.
            neighbors = torch.where(history.mask, history.neighbors, nodes[:, None])
            nodes = torch.cat([nodes[:, None], neighbors], dim=1)[order]
            times = torch.cat([times[:, None], history.times], dim=1)[order]
            if number:
                positions, reads = distinct(nodes, times)
                nodes, times = nodes.take(positions), times.take(positions)
            else:
                features = graph.node_features(nodes)
                reads = features.index
            events, runs = graph.event_features(history.events[order]), _runs(lengths, graph.device)
            hops.append(Hop(reads, events, history.gaps[order], history.mask[order], runs, order.argsort()))
        return HopPlan(features, hops[::-1])

    def embed(self, queries: Queries, plan: HopPlan) -> Output:
        vectors = self.blank.expand(len(plan.node_features.values), -1)
        if self.node_input is not None:
            vectors = vectors + self.node_input(plan.node_features.values)
        for number, hop in enumerate(plan.hops):
            vectors = take(
                torch.cat([self._pass(number, vectors, hop, *run) for run in hop.runs]), hop.places
            )
        return Output(embeddings=vectors)

    def _pass(self, number: int, vectors: Tensor, hop: Hop, rows: slice, slots: int) -> Tensor:
        context = [take(vectors, hop.reads[rows, 1 : 1 + slots])] if self._neighbors_differ(number) else []
        if hop.events.values.shape[1]:
            context.append(take(hop.events.values, hop.events.index[rows, :slots]))
        context.append(self.time(hop.gaps[rows, :slots]))
        return self.layers[number](take(vectors, hop.reads[rows, 0]), context, hop.mask[rows, :slots])

    def _neighbors_differ(self, layer: int) -> bool:
        return layer > 0 or self.node_input is not None


def _runs(lengths: Tensor, device: torch.device) -> list[tuple[slice, int]]:
    """Short runs skip most padding and stay in a CPU's cache. A GPU would rather save the launches."""
    size = _RUN_ROWS if device.type == "cpu" else len(lengths)
    runs = [slice(start, start + size) for start in range(0, len(lengths), size)]
    return [(rows, max(1, int(lengths[rows][-1]))) for rows in runs]
