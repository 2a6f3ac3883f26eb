"""What a batch leaves behind in node memory, and where that goes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.lookups import unique
from dytag_dist.graph.stream import Stream
from dytag_dist.store.routes import Route
from dytag_dist.store.state import StateLayout
from dytag_dist.store.transfers import moved

NODE, ORDER, COUNT = range(
    3
)  # the columns of a write's key; its order is 2 * event, plus 1 for a destination


@dataclass(frozen=True)
class Writes:
    """What some events leave behind: rows for their sources, then for their destinations."""

    memory: Tensor  # [2 * events, layout.memory], with the pending message applied
    message: Tensor  # [2 * events, layout.message]
    record: Tensor | None = None  # [events, layout.record]


@dataclass(frozen=True)
class WritePlan:
    """Every worker knows the whole batch and each one's share, so this needs no exchange."""

    keys: np.ndarray  # of the rows that reach this owner
    rows: Route
    records: Route | None
    events: range  # from the batch's first to its last

    @classmethod
    def of(
        cls, batch: Tensor, computed: int, layout: StateLayout, stream: Stream, group: WorkerGroup
    ) -> Self:
        """This worker's `Writes` will be of `computed` events: its share, and then any filler or padding."""
        events, starts = (
            batch.numpy(),
            np.array([group.share(len(batch), r).start for r in range(group.size)]),
        )
        senders = np.repeat(np.arange(group.size), np.diff(starts, append=len(events)))
        places = np.arange(len(events)) - starts[senders]
        nodes = np.stack([stream.src.numpy()[events], stream.dst.numpy()[events]], axis=1).ravel()
        ends = np.arange(len(nodes))
        if layout.aggregation == "last":  # the others would only be overwritten
            distinct, slots = unique(torch.from_numpy(nodes))
            ends = np.zeros(len(distinct), np.int64)
            np.maximum.at(ends, slots.numpy(), np.arange(len(nodes)))
        event, side = np.divmod(ends, 2)
        rows, arriving = Route.for_writing(
            nodes[ends], senders[event], places[event] + side * computed, group
        )
        keys = np.stack([nodes[ends], 2 * events[event] + side, np.ones_like(ends)], axis=1)[arriving]
        records = Route.for_writing(events, senders, places, group)[0] if layout.record else None
        return cls(keys, rows, records, range(events[0], events[-1] + 1) if len(events) else range(0))


def one_per_node(
    keys: np.ndarray, rows: Tensor, layout: StateLayout, stream: Stream
) -> tuple[np.ndarray, Tensor]:
    """Each node's newest write; for a mean or a sum, with the sum and the count of its messages."""
    newest_first = keys[:, ORDER].argsort()[::-1]
    nodes, firsts = np.unique(keys[newest_first, NODE], return_index=True)
    newest = newest_first[firsts]
    kept_keys, kept = keys[newest], rows.index_select(0, moved(torch.from_numpy(newest), rows.device))
    if layout.aggregation == "last":
        return kept_keys, kept
    slots, messages = nodes.searchsorted(keys[:, NODE]), rows[:, layout.memory :]
    kept_keys[:, COUNT] = np.bincount(slots, keys[:, COUNT], len(nodes))
    if any(layout.fading):
        gaps = stream.scale.gaps(stream.time[kept_keys[slots, ORDER] // 2], stream.time[keys[:, ORDER] // 2])
        weights = moved((-gaps[:, None] * torch.tensor(layout.fading)).exp(), rows.device)
        messages = (messages.unflatten(1, (weights.shape[1], -1)) * weights[..., None]).flatten(1)
    kept[:, layout.memory :].zero_().index_add_(0, moved(torch.from_numpy(slots), rows.device), messages)
    return kept_keys, kept
