"""Node memory that advances by windows, and gives the same values on any number of workers.

A node's row holds its memory and the one message that is still to be applied to it. The model applies that
message whenever it reads the row, which is how its update weights get a gradient. What the events of a
window write is staged, and reaches the table when the next window opens.

Once the weights are frozen, a message is applied only once, as it reaches the table.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.stream import Stream
from dytag_dist.store.features import FeatureTable, Rows
from dytag_dist.store.paging import moved_to_disk
from dytag_dist.store.state import StateLayout, StateTables
from dytag_dist.store.table import Route, ShardedTable
from dytag_dist.store.transfers import moved

Part = dict[str, Tensor]
_PART_BYTES = 64 << 20
_NODE, _ORDER, _COUNT = range(3)  # the columns of a staged write's key


@dataclass(frozen=True)
class NodeRows:
    """The rows of those asked-for nodes that were ever written. The others' memory is zero."""

    slots: Tensor  # for each node asked for, its row here, or `len(memory)`
    memory: Tensor
    message: Tensor
    event: Rows  # features of the message's event
    last_event: Tensor  # for each node asked for, the last event written to it, or -1; on the host
    applied: bool = False  # whether `memory` has had its message, which is then gone


Update = Callable[[NodeRows], Tensor]  # each row's memory with its pending message applied


@dataclass(frozen=True)
class Writes:
    """What some events leave behind: rows for their sources, then for their destinations."""

    memory: Tensor  # [2 * events, layout.memory], with the pending message applied
    message: Tensor  # [2 * events, layout.message]
    record: Tensor | None = None  # [events, layout.record]


class NodeMemory:
    """Every method but `snapshot` is a collective."""

    def __init__(
        self,
        layout: StateLayout,
        tables: StateTables,
        stream: Stream,
        features: FeatureTable,
        group: WorkerGroup,
    ) -> None:
        self.layout, self.stream, self.features, self.group = layout, stream, features, group
        self.rows, self.clock, self.records = tables.rows, tables.clock, tables.records
        self._snapshot_folder = tables.snapshot_folder
        self.window = 0  # events before this one are in the table
        self.recorded = range(0)  # events that may have a record
        self.staged: list[tuple[Tensor, Tensor]] = []
        self._update: Update | None = None

    @torch.no_grad()
    def freeze(self, update: Update | None) -> None:
        """From here on, rows are kept with `update` applied. Its weights must not change again."""
        if update is None:
            return
        self._update, pieces = update, self._pieces(self._written_nodes(), self.rows)
        for number in range(max(self.group.gather(len(pieces)))):
            nodes = pieces[number] if number < len(pieces) else torch.empty(0, dtype=torch.int64)
            rows = self.rows.get(nodes)
            rows[:, : self.layout.memory] = self._applied(rows, self.clock.get(nodes)[:, 0] - 1)
            self.rows.put(nodes, rows)
        self.rows.keep_columns(self.layout.memory)

    def read(self, nodes: Tensor) -> NodeRows:
        """`nodes` are distinct, and on the host, which works out every shape without asking the device."""
        route = Route(nodes, self.group)
        last_event = self.clock.read(route, nodes.device)[:, 0] - 1
        written = last_event >= 0
        route = route.narrowed(written, lambda owned: self.clock.get(owned)[:, 0] > 0)
        rows = self.rows.read(route, self.group.device)
        slots = moved(torch.where(written, written.cumsum(0) - 1, len(rows)), rows.device)
        if self._update:
            return NodeRows(slots, rows, rows[:, :0], Rows(slots[:0]), last_event, applied=True)
        return NodeRows(slots, *self._parts(rows, last_event[written]), last_event)

    def _parts(self, rows: Tensor, events: Tensor) -> tuple[Tensor, Tensor, Rows]:
        """Each row's memory, its message, and the features of the event that wrote it."""
        memory, message, features = rows.tensor_split(
            [self.layout.memory, self.layout.memory + self.layout.message], dim=1
        )
        if self.layout.aggregation == "mean":
            event = Rows(torch.arange(len(rows), device=rows.device), features)
        elif self.layout.aggregation == "sum":
            event = Rows(rows.new_empty(0, dtype=torch.int64), features)
        else:
            event = self.features.read(events)
        return memory, message, event

    def _applied(self, rows: Tensor, events: Tensor) -> Tensor:
        assert self._update is not None
        rows = moved(rows, self.group.device)
        return self._update(NodeRows(torch.arange(len(rows)), *self._parts(rows, events), events))

    def read_records(self, events: Tensor) -> Rows:
        """Zeros for event -1, and for events of the open window, lest a score depend on the batch size."""
        ids, index = self.group.distinct(torch.where(events < self.window, events, -1))
        values = self.records.read(Route(ids.clamp(min=0), self.group), self.group.device)
        values[: int((ids < 0).sum())] = 0
        return Rows(moved(index, values.device), values)

    def stage(self, batch: Tensor, events: Tensor, writes: Writes) -> None:
        """Takes the writes of `events`, this worker's share of `batch`; a filler event's are dropped."""
        count, ends = len(events), 2 * len(events)
        values = [writes.memory[:ends], writes.message[:ends]]
        if self.layout.aggregation == "mean":
            features = self.features.read(events.repeat(2))
            values.append(features.values[features.index])
        nodes = torch.cat([self.stream.src[events], self.stream.dst[events]])
        order = torch.cat([2 * events, 2 * events + 1])
        keys = torch.stack([nodes, order, torch.ones_like(nodes)], dim=1)
        keys, rows = self._one_per_node(keys, torch.cat([part.detach().float() for part in values], dim=1))
        self.staged.append((keys, moved(rows, self.rows.shard.device)))
        if writes.record is not None and len(batch):
            self.records.write(Route.of_shares(batch, self.group), writes.record[:count].detach().float())
            self.recorded = range(self.recorded.start if self.recorded else int(batch[0]), int(batch[-1]) + 1)

    def open_window(self, start: int) -> None:
        """Closes the open window, unless it is the one that begins at event `start`."""
        if start == self.window:
            return
        keys, rows = self._staged_together()
        if self.group.size > 1:
            route = Route(keys, self.group)
            keys, rows = self._one_per_node(route.ids, route.to_owners(rows))
        if self.layout.aggregation == "mean":
            rows[:, self.layout.memory :] /= moved(keys[:, _COUNT, None], rows.device)
        events = keys[:, _ORDER] // 2
        self.rows.put(keys[:, _NODE], self._applied(rows, events) if self._update else rows)
        self.clock.put(keys[:, _NODE], events[:, None] + 1)
        self.window, self.staged = start, []

    def snapshot(self) -> list[Part]:
        """Host copies of this worker's written rows and staged writes, keyed by node."""
        keys, rows = self._staged_together()
        position = torch.tensor([self.window, self.recorded.start, self.recorded.stop])
        parts = [{"position": position, "staged_keys": keys, "staged_rows": rows.cpu()}]
        for ids in self._pieces(self._written_nodes(), self.rows):
            rows = self.rows.get(ids)
            if self._snapshot_folder:
                rows = moved_to_disk(rows, self._snapshot_folder)
            parts.append({"nodes": ids, "clock": self.clock.get(ids), "rows": rows})
        return parts

    def records_since(self, event: int) -> Iterator[Callable[[], Part]]:
        """Readers of this worker's records from `event` on. Records never change, so these can run later."""
        table = self.records
        for ids in self._pieces(table.owned(max(event, self.recorded.start), self.recorded.stop), table):
            yield partial(lambda ids: {"events": ids, "records": table.get(ids)}, ids)

    def restore(self, part: Part) -> None:
        """Takes in one part, saved by any number of workers. A worker with none left passes `{}`."""
        for key, name, table in (
            ("nodes", "rows", self.rows),
            ("nodes", "clock", self.clock),
            ("events", "records", self.records),
        ):
            if table.shard.shape[1]:
                ids = part.get(key, torch.empty(0, dtype=torch.int64))
                table.write(Route(ids, self.group), part.get(name, table.shard[:0].cpu()))
        if "staged_keys" in part:
            self.staged.append((part["staged_keys"], part["staged_rows"].to(self.rows.shard.device)))
        for position in self.group.gather(part["position"].tolist() if "position" in part else None):
            if position:
                self.window, self.recorded = position[0], range(*position[1:])

    def _written_nodes(self) -> Tensor:
        return self.clock.shard[:, 0].nonzero()[:, 0] * self.group.size + self.group.rank

    def _staged_together(self) -> tuple[Tensor, Tensor]:
        if not self.staged:
            width = self.layout.row_width(self.features.width)
            return torch.empty((0, 3), dtype=torch.int64), self.rows.shard.new_empty(0, width)
        keys, rows = zip(*self.staged, strict=True)
        return self._one_per_node(torch.cat(keys), torch.cat(rows))

    def _one_per_node(self, keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each node's newest write; for a mean or a sum, with the sum and the count of its messages."""
        by_age = keys[:, _ORDER].argsort()
        nodes, slots = keys[by_age, _NODE].unique(return_inverse=True)
        newest = by_age[torch.zeros_like(nodes).scatter_reduce_(0, slots, torch.arange(len(keys)), "amax")]
        kept_keys, kept = keys[newest], rows.index_select(0, moved(newest, rows.device))
        if self.layout.aggregation != "last":
            slots = slots[by_age.argsort()]
            kept_keys[:, _COUNT] = torch.zeros_like(nodes).index_add_(0, slots, keys[:, _COUNT])
            messages = slice(self.layout.memory, None)
            faded = self._faded(rows[:, messages], keys[:, _ORDER] // 2, kept_keys[slots, _ORDER] // 2)
            kept[:, messages].zero_().index_add_(0, moved(slots, rows.device), faded)
        return kept_keys, kept

    def _faded(self, messages: Tensor, events: Tensor, until: Tensor) -> Tensor:
        if not any(self.layout.fading):
            return messages
        gaps = self.stream.scale.gaps(self.stream.time[until], self.stream.time[events])
        weights = moved((-gaps[:, None] * torch.tensor(self.layout.fading)).exp(), messages.device)
        return (messages.unflatten(1, (weights.shape[1], -1)) * weights[..., None]).flatten(1)

    @staticmethod
    def _pieces(ids: Tensor, table: ShardedTable) -> tuple[Tensor, ...]:
        return ids.split(max(1, _PART_BYTES // table.shard[:1].nbytes)) if len(ids) else ()
