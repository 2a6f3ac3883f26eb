"""Node memory that advances by windows, and gives the same values on any number of workers.

A node's row holds its memory and the one message that is still to be applied to it. The model applies that
message whenever it reads the row, which is how its update weights get a gradient. What the events of a
window write waits with its owner, and reaches the table when the next window opens.

Once the weights are frozen, a message is applied only once, as it reaches the table.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dytag_dist.graph.stream import Stream
from dytag_dist.store.features import FeatureTable, Rows
from dytag_dist.store.paging import moved_to_disk
from dytag_dist.store.routes import Route
from dytag_dist.store.state import Intake, StateLayout, StateTables
from dytag_dist.store.table import ShardedTable
from dytag_dist.store.transfers import moved
from dytag_dist.store.writes import COUNT, NODE, ORDER, WritePlan, Writes, one_per_node

Part = dict[str, Tensor]
_PART_BYTES = 64 << 20


@dataclass(frozen=True)
class NodeRows:
    """The rows of those asked-for nodes that were ever written. The others' memory is zero."""

    stored: Rows  # its index has, for each node asked for, its row or -1
    widths: tuple[int, int]  # of a row's memory and of its message
    last_features: Rows | None = None  # of each row's event, unless the row holds them
    applied: bool = False  # whether `memory` has had its message, which is then gone

    @property
    def slots(self) -> Tensor:
        """For each node asked for, its row here, or `len(memory)`."""
        return self.stored.index % (len(self.stored.values) + 1)

    @property
    def memory(self) -> Tensor:
        return self.stored.values[:, : self.widths[0]]

    @property
    def message(self) -> Tensor:
        return self.stored.values[:, self.widths[0] : sum(self.widths)]

    @property
    def event(self) -> Rows:
        """Features of the message's event."""
        rows = self.stored.values
        return self.last_features or Rows(
            torch.arange(len(rows), device=rows.device), rows[:, sum(self.widths) :]
        )


Update = Callable[[NodeRows], Tensor]  # each row's memory with its pending message applied


class _Staged(NamedTuple):
    keys: np.ndarray
    rows: Tensor
    route: Route


class NodeMemory:
    """Every method but `snapshot` and `records_since` is a collective."""

    def __init__(
        self, layout: StateLayout, tables: StateTables, intake: Intake, stream: Stream, features: FeatureTable
    ) -> None:
        self.layout, self.intake, self.stream, self.features = layout, intake, stream, features
        self.rows, self.records, self.group = tables.rows, tables.records, tables.rows.group
        self._snapshot_folder = tables.snapshot_folder
        self.window = 0  # events before this one are in the table
        self.recorded = range(0)  # events that may have a record
        self.staged: list[_Staged] = []
        self._update: Update | None = None

    @torch.no_grad()
    def freeze(self, update: Update | None) -> None:
        """From here on, rows are kept with `update` applied. Its weights must not change again."""
        if update is None:
            return
        pieces = _pieces(self.written_nodes(), self.rows)
        for number in range(max(self.group.gather(len(pieces)))):
            nodes = pieces[number] if number < len(pieces) else np.empty(0, np.int64)
            rows, events = self.rows.get(nodes), self.intake.last_events(torch.from_numpy(nodes), self.window)
            rows[:, : self.layout.memory] = self._applied(update, rows, events)
            self.rows.put(self.rows.local(nodes), rows)
        self.rows.keep_columns(self.layout.memory)
        self._update = update

    @property
    def is_frozen(self) -> bool:
        return self._update is not None

    @torch.no_grad()
    def stage(self, plan: WritePlan, writes: Writes) -> None:
        rows = torch.cat([writes.memory, writes.message], dim=1).float()
        rows = plan.rows.to_owners(rows, self.group)
        if self.layout.aggregation == "mean":
            features = self.features.read(torch.from_numpy(plan.keys[:, ORDER] // 2))
            rows = torch.cat([rows, features.values[features.index]], dim=1)
        self.staged.append(_Staged(plan.keys, moved(rows, self.rows.shard.device), plan.rows))
        if plan.records and writes.record is not None and plan.events:
            self.records.write(plan.records, writes.record.float())
            self.recorded = range((self.recorded or plan.events).start, plan.events.stop)

    def open_window(self, start: int) -> None:
        """Closes the open window, unless it is the one that begins at event `start`."""
        if start == self.window:
            return
        if self._update or self.layout.aggregation != "last":
            keys, rows, route = self._merged()
            if self.layout.aggregation == "mean":
                rows[:, self.layout.memory :] /= moved(torch.from_numpy(keys[:, COUNT, None]), rows.device)
            if self._update:
                rows = self._applied(self._update, rows, torch.from_numpy(keys[:, ORDER] // 2))
            self.staged = [_Staged(keys, rows, route)]
        for part in self.staged:  # the newest last
            self.rows.put(part.route, part.rows)
        self.window, self.staged = start, []

    def written_nodes(self) -> np.ndarray:
        """This worker's."""
        nodes = self.rows.owned(0, (len(self.rows.shard) - 1) * self.group.size)
        return nodes[self.intake.last_events(torch.from_numpy(nodes), self.window).numpy() >= 0]

    def snapshot(self) -> list[Part]:
        """Host copies of this worker's written rows and staged writes, keyed by node."""
        keys, rows = self._staged_together()
        position = torch.tensor([self.window, self.recorded.start, self.recorded.stop])
        parts = [{"position": position, "staged_keys": torch.from_numpy(keys), "staged_rows": rows.cpu()}]
        for ids in _pieces(self.written_nodes(), self.rows):
            rows = self.rows.get(ids)
            if self._snapshot_folder:
                rows = moved_to_disk(rows, self._snapshot_folder)
            parts.append({"nodes": torch.from_numpy(ids), "rows": rows})
        return parts

    def records_since(self, event: int) -> Iterator[Callable[[], Part]]:
        """Readers of this worker's records from `event` on. Records never change, so these can run later."""
        table = self.records
        for ids in _pieces(table.owned(max(event, self.recorded.start), self.recorded.stop), table):
            yield partial(lambda ids: {"events": torch.from_numpy(ids), "records": table.get(ids)}, ids)

    def restore(self, part: Part) -> None:
        """Takes in one part, saved by any number of workers. A worker with none left passes `{}`."""
        nothing = torch.empty(0, 1, dtype=torch.int64)
        for key, name, table in (("nodes", "rows", self.rows), ("events", "records", self.records)):
            if table.shard.shape[1]:
                route, _ = self._route_to_owners(part.get(key, nothing).reshape(-1, 1))
                table.write(route, part.get(name, table.shard[:0].cpu()))
        route, keys = self._route_to_owners(part.get("staged_keys", nothing.view(0, 3)))
        rows = route.to_owners(part.get("staged_rows", self.rows.shard[:0].cpu()), self.group)
        self.staged.append(_Staged(keys, rows.to(self.rows.shard.device), route))
        if self.layout.aggregation == "last":  # whose parts are written as they stand
            self.staged = [self._merged()]
        for position in self.group.gather(part["position"].tolist() if "position" in part else None):
            if position:
                self.window, self.recorded = position[0], range(*position[1:])

    def _route_to_owners(self, keys: Tensor) -> tuple[Route, np.ndarray]:
        """For keys that only their holders know, with an id in the first column. Also those that arrive."""
        shares = self.group.gather(keys.numpy())
        senders = np.repeat(np.arange(len(shares)), list(map(len, shares)))
        everyone, places = np.concatenate(shares), np.concatenate([np.arange(len(each)) for each in shares])
        route, arriving = Route.for_writing(everyone[:, NODE], senders, places, self.group)
        return route, everyone[arriving]

    def _staged_together(self) -> tuple[np.ndarray, Tensor]:
        if not self.staged:
            width = self.layout.row_width(self.features.width)
            return np.empty((0, 3), np.int64), self.rows.shard.new_empty(0, width)
        return np.concatenate([part.keys for part in self.staged]), torch.cat(
            [part.rows for part in self.staged]
        )

    def _merged(self) -> _Staged:
        keys, rows = one_per_node(*self._staged_together(), self.layout, self.stream)
        return _Staged(keys, rows, self.rows.local(keys[:, NODE]))

    def _applied(self, update: Update, rows: Tensor, events: Tensor) -> Tensor:
        stored = Rows(torch.arange(len(rows)), moved(rows, self.group.device))
        last_features = self.features.read(events) if self.layout.aggregation == "last" else None
        return update(NodeRows(stored, (self.layout.memory, self.layout.message), last_features))


def _pieces(ids: np.ndarray, table: ShardedTable) -> list[np.ndarray]:
    size = max(1, _PART_BYTES // max(1, table.shard[0].nbytes))
    return [ids[start : start + size] for start in range(0, len(ids), size)]
