"""What a model may ask of the graph while it plans a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dytag_dist.graph.index import TemporalIndex
from dytag_dist.graph.pairs import PairHistory
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import History, Milestones, Stream
from dytag_dist.store.features import FeatureTable, Rows
from dytag_dist.store.memory import NodeMemory, NodeRows
from dytag_dist.store.transfers import moved


@dataclass(frozen=True)
class InputTables:
    nodes: FeatureTable
    events: FeatureTable
    device_streams: dict[TemporalIndex, Stream] = field(default_factory=dict)  # by the index of the host's


@dataclass
class NodeState:
    """Node memory for a batch. The rows and ages are set when the batch's turn comes."""

    nodes: Tensor  # distinct
    own: Tensor  # [queries] into `nodes`
    neighbors: Tensor  # [queries, slots] into `nodes`; any node in an empty slot
    times: Tensor  # [queries]
    rows: NodeRows = field(init=False)
    age: Tensor = field(init=False)  # [queries] time since the node was last written; 0 if it never was
    neighbor_ages: Tensor = field(init=False)  # [queries, slots] the same, of the neighbours


class GraphView:
    """Histories come back at once. Vectors and state are only requested, and filled in before `forward`.

    Everything is strictly earlier than the time asked about. Node -1 and event -1 stand for an empty slot.
    """

    def __init__(
        self, stream: Stream, node_table: FeatureTable, event_table: FeatureTable, seed: tuple[int, ...]
    ) -> None:
        self.stream = stream
        self.device = node_table.group.device
        self._node_table, self._event_table, self._seed = node_table, event_table, seed
        self._vector_requests: list[tuple[FeatureTable, Tensor, Rows]] = []
        self._state_requests: list[Callable[[NodeMemory], None]] = []

    def latest(self, nodes: Tensor, times: Tensor, count: int) -> History:
        """Each node's last `count` events, newest first."""
        return self.stream.latest(nodes, times, count)

    def uniform(self, nodes: Tensor, times: Tensor, count: int, salt: int | Tensor = 0) -> History:
        """`count` draws from all of each node's history. A node at a time draws the same unless salted."""
        return self.stream.uniform(nodes, times, count, *self._seed, salt)

    def recent(
        self, nodes: Tensor, times: Tensor, count: int, rate: float, horizon: int, salt: int | Tensor = 0
    ) -> History:
        """As `uniform`, but among the last `horizon` events, each with weight exp(-`rate` · its gap)."""
        return self.stream.recent(nodes, times, count, rate, horizon, *self._seed, salt)

    def pair_history(self, src: Tensor, dst: Tensor, times: Tensor, count: int) -> PairHistory:
        """How many events went from each source to its destination, and the last `count` of them."""
        return self.stream.pair_history(src, dst, times, count)

    def milestones(
        self, nodes: Tensor, times: Tensor, ranks: Sequence[int], *, others: Tensor | None = None
    ) -> Milestones:
        """Of each node's events, or of those that join it to another. The tensors broadcast to `nodes`."""
        return self.stream.milestones(nodes, others, times, ranks)

    def first_meetings(self, nodes: Tensor, others: Tensor, times: Tensor) -> Tensor:
        """The first event that joined each node and another, or -1. The tensors broadcast."""
        return self.stream.first_meetings(nodes, others, times)

    def counts_through(self, nodes: Tensor, events: Tensor) -> Tensor:
        """How many events each node had had once that earlier one was over."""
        first, end = self.stream.index.span(nodes, events + 1)
        return end - first

    def node_features(self, nodes: Tensor) -> Rows:
        return self._request(self._node_table, nodes)

    def event_features(self, events: Tensor) -> Rows:
        return self._request(self._event_table, events)

    def node_state(self, queries: Queries, neighbors: Tensor) -> NodeState:
        asked = torch.cat([queries.nodes[:, None], neighbors], dim=1)
        nodes, slots = self._node_table.group.distinct(torch.where(asked >= 0, asked, asked[:, :1]))
        state, on_host = NodeState(nodes, slots[:, 0], slots[:, 1:], queries.times), nodes.cpu()

        def fill(memory: NodeMemory) -> None:
            state.rows = rows = memory.read(on_host)
            then = moved(memory.stream.time[rows.last_event], self.device)
            written = rows.slots < len(rows.memory)
            slots, now = torch.cat([state.own[:, None], state.neighbors], dim=1), state.times[:, None]
            ages = self.stream.scale.gaps(now, torch.where(written[slots], then[slots], now))
            state.age, state.neighbor_ages = ages[:, 0], ages[:, 1:]

        self._state_requests.append(fill)
        return state

    def records(self, events: Tensor) -> Rows:
        """What the model wrote for each event; zeros until the event's window has closed."""
        distinct, index = events.unique(return_inverse=True)
        records, on_host = Rows(index), distinct.cpu()

        def fill(memory: NodeMemory) -> None:
            found = memory.read_records(on_host)
            records.index, records.values = found.index[records.index], found.values

        self._state_requests.append(fill)
        return records

    def prefetch(self) -> None:
        """Fills in what needs no other worker. Safe in any thread."""
        self._fetch(sharded=False)

    def complete(self, memory: NodeMemory | None) -> None:
        """Fills in the rest. A collective."""
        self._fetch(sharded=True)
        if memory is not None:
            for fill in self._state_requests:
                fill(memory)
        self._state_requests.clear()  # they refer to this view: the cycle would keep the batch's rows alive

    def _request(self, table: FeatureTable, ids: Tensor) -> Rows:
        rows, index = table.locate(ids)
        self._vector_requests.append((table, rows, request := Rows(index)))
        return request

    def _fetch(self, *, sharded: bool) -> None:
        for table, rows, request in self._vector_requests:
            if (table.sharded is not None) == sharded:
                request.values = table.fetch(rows)
