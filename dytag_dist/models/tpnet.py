"""TPNet (Lu et al., 2024): temporal walk matrices, kept as random projections, and read by an MLP-Mixer.

Level l of a node sums a random vector for the far end of each l-step walk back in time from it, weighted by
exp(-λ · age) for every step. Level 0 is the node's own random vector, and the others are its state.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History
from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.base import ModelSettings, ModelShape, Output
from dytag_dist.models.joint_model import JointModel, Pairs
from dytag_dist.models.layers.basic import TimeEncoder, take, two_layers, with_zero_row
from dytag_dist.models.layers.distinct import distinct, one_empty
from dytag_dist.models.layers.dropout import Dropout
from dytag_dist.models.layers.mixer import Mixer
from dytag_dist.models.layers.tokens import TokenInput, Tokens, with_itself
from dytag_dist.store.features import Rows
from dytag_dist.store.state import StateLayout
from dytag_dist.store.view import GraphView, NodeState
from dytag_dist.store.writes import Writes

_SIGNS_A_WORD = 32


class TPNetSettings(ModelSettings):
    neighbors: PositiveInt = 20
    layers: PositiveInt = Field(2, description="Mixer layers.")
    walk_length: int = Field(3, ge=1, le=3, description="The longest walks that are counted.")
    projection_dim: PositiveInt = Field(128, description="Width of the random projections.")
    decay: NonNegativeFloat = Field(1.0, description="λ, for each training period of a step's age.")
    window: PositiveInt | None = Field(
        None, description="W: the projections advance after this many events; else after `train.batch_size`."
    )


@dataclass(frozen=True)
class Reading:
    """What scoring needs. A relation is a distinct (node, end of a pair)."""

    pairs: Pairs
    has_history: Tensor  # [queries]
    related: Tensor  # [relations] flat positions of the node in [queries, 1 + slots]
    ends: Tensor  # [relations] queries
    between: Tensor  # [pairs] the relation of the source to the destination
    tokens: Tokens  # of the real slots of both ends of every pair
    relations: Tensor  # [tokens, 2] of the token's neighbour to the source, and to the destination
    places: Tensor  # [histories, slots] into the tokens; past the end for an empty slot
    histories: Tensor  # [pairs, 2] into those


class TPNet(JointModel):
    Settings = TPNetSettings
    bf16_from_dim = 64
    search_space: ClassVar[dict[str, Any]] = {
        **JointModel.search_space,
        "model.decay": {"low": 0.1, "high": 100.0, "log": True},
    }

    def __init__(self, settings: TPNetSettings, shape: ModelShape) -> None:
        super().__init__(settings, shape)
        dim, levels, products = settings.dim, settings.walk_length, (2 * settings.walk_length + 2) ** 2
        self.rate, width = settings.decay / shape.time.span, levels * settings.projection_dim
        fading = tuple(self.rate * level for level in range(1, levels + 1))
        self.state = StateLayout(settings.window, width, width, aggregation="sum", fading=fading)
        self.time = TimeEncoder(settings.time_dim, TimeScale(1.0, math.log1p(shape.time.span)))
        self.relation = two_layers(products, 4 * products, products)
        self.input = TokenInput(
            [shape.node_width, shape.event_width, settings.time_dim, products, products], 2 * dim
        )
        self.token = nn.Sequential(nn.GELU(), Dropout(settings.dropout), nn.Linear(2 * dim, dim))
        self.blank = nn.Parameter(torch.randn(1, dim) * dim**-0.5)  # the token of an empty slot
        self.mixer = Mixer(settings.neighbors, dim, settings.layers, settings.dropout)
        self.between = nn.Linear(products, dim, bias=False)

    def plan(self, graph: GraphView, queries: Queries) -> tuple[NodeState, Reading | None]:
        history = graph.latest(queries.nodes, queries.times, self.settings.neighbors * queries.scored)
        state = graph.node_state(queries, history.neighbors)
        return state, _reading(graph, queries, with_itself(queries, history)) if queries.scored else None

    def forward(self, queries: Queries, plan: tuple[NodeState, Reading | None]) -> Output:
        state, reading = plan
        stored = self._projections(state)
        nodes = torch.cat([state.own[:, None], state.neighbors], dim=1)
        ages = torch.cat([state.age[:, None], state.neighbor_ages], dim=1)
        fades = (ages[..., None] * torch.arange(stored.shape[1], device=ages.device) * -self.rate).exp()
        own = take(stored, state.own) * fades[:, 0, :, None]  # [queries, levels, width], at the query's time
        ends, others = queries.true_ends()
        # An event extends each of the partner's walks by one step.
        writes = Writes(take(own[:, 1:], ends).flatten(1), take(own[:, :-1], others).flatten(1))
        if reading is None:
            return Output(writes=writes)
        # No walk reaches a node without history, so its random vector could only add noise that follows
        # its number, which an append changes.
        own = own * reading.has_history[:, None, None]
        fades[:, 0] *= reading.has_history[:, None]
        related = (
            take(stored, nodes.take(reading.related)) * take(fades.flatten(0, 1), reading.related)[..., None]
        )
        joined = torch.cat([related, take(own, reading.ends)], dim=1)
        relations = self.relation((joined @ joined.mT).flatten(1).nan_to_num_().relu_().log1p_())
        to_ends = [Rows(index, relations) for index in reading.relations.unbind(1)]
        tokens = self.token(self.input([*reading.tokens.parts(self.time), *to_ends]))
        embeddings = take(
            self.mixer(take(torch.cat([tokens, self.blank]), reading.places)), reading.histories
        )
        output = self.decode(embeddings, reading.pairs, self.between(take(relations, reading.between)))
        return replace(output, writes=writes)

    def _projections(self, state: NodeState) -> Tensor:
        """[nodes, levels, width], as of each node's last write."""
        rows, width = state.rows, self.settings.projection_dim
        walks = take(with_zero_row(rows.memory + rows.message), rows.slots).unflatten(1, (-1, width))
        return torch.cat([random_vectors(state.nodes, width)[:, None], walks], dim=1)


def random_vectors(nodes: Tensor, width: int) -> Tensor:
    """Of length 1, with signs that follow from the node's number alone."""
    words = keyed_integers(nodes[:, None], torch.arange(-(-width // _SIGNS_A_WORD), device=nodes.device))
    bits = (words[..., None] >> torch.arange(_SIGNS_A_WORD, device=nodes.device)) & 1
    return (2 * bits.flatten(1)[:, :width] - 1) * width**-0.5


def _reading(graph: GraphView, queries: Queries, history: History) -> Reading:
    pairs = Pairs.of(queries)
    slots = pairs.slots(history.mask.shape[1])
    real = history.mask.take(slots[..., 1:])
    chosen, owners = slots[..., 1:][real], pairs.ends[real.nonzero()[:, 0]]
    related = torch.cat([slots[:, 0, 0], chosen.repeat_interleave(2)])
    ends = torch.cat([pairs.ends[:, 1], owners.flatten()])
    positions, index = distinct(history.neighbors.take(related) * len(queries.nodes) + ends)
    between, relations = index.tensor_split([len(slots)])
    tokens = Tokens.of(graph, replace(history, gaps=history.gaps.log1p()), chosen)
    places = torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, len(chosen)).flatten(0, 1)
    has_history = history.mask[:, 1]
    kept, histories = one_empty(has_history[pairs.ends.flatten()])
    return Reading(
        pairs,
        has_history,
        related[positions],
        ends[positions],
        between,
        tokens,
        relations.view(-1, 2),
        places[kept],
        histories.view(-1, 2),
    )
