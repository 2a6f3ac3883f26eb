"""A model from outside the package. In the folder that holds this file:

dytag train data.path=DATASET model.name=own_model:MeanOfHistory cluster.workers=2
dytag tune data.path=DATASET model.name=own_model:MeanOfHistory
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel, Output
from dytag_dist.models.layers.basic import TimeEncoder, two_layers
from dytag_dist.store.features import Rows
from dytag_dist.store.view import GraphView


class MeanSettings(ModelSettings):
    hidden: PositiveInt = 64  # becomes the key `model.hidden`


@dataclass(frozen=True)
class Plan:
    history: History
    own: Rows
    events: Rows


class MeanOfHistory(NodeModel):
    """Embeds a node from its own text, and from the mean of its latest events' texts and ages."""

    Settings = MeanSettings
    learning_rate = 3e-3
    search_space: ClassVar[dict[str, Any]] = {"model.hidden": [16, 64], "model.neighbors": [5, 20]}

    def __init__(self, settings: MeanSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        self.time = TimeEncoder(settings.time_dim, shape.time)
        self.event = nn.Linear(shape.event_width + settings.time_dim, settings.hidden)
        self.merge = two_layers(shape.node_width + settings.hidden, settings.hidden, settings.dim)

    def plan(self, graph: GraphView, queries: Queries) -> Plan:
        history = graph.latest(queries.nodes, queries.times, self.settings.neighbors)
        return Plan(history, graph.node_features(queries.nodes), graph.event_features(history.events))

    def embed(self, queries: Queries, plan: Plan) -> Output:
        events = self.event(torch.cat([spread(plan.events), self.time(plan.history.gaps)], dim=2)).relu()
        mean = (events * plan.history.mask[..., None]).mean(1)
        return Output(embeddings=self.merge(torch.cat([spread(plan.own), mean], dim=1)))


def spread(rows: Rows) -> Tensor:
    """Vectors arrive once for each distinct text."""
    return rows.values[rows.index]
