"""From batches of events to model inputs: the stage that needs no weights, and so can run ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import Stream
from dytag_dist.models.base import Output
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.view import GraphView
from dytag_dist.store.world import World
from dytag_dist.training.workspace import Workspace

T = TypeVar("T")
_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Inputs:
    """One worker's part of a batch.

    A worker whose share is empty computes a filler event that counts for nothing, so that it still calls
    every module and joins every collective.
    """

    batch: EventBatch
    events: Tensor  # its share
    queries: Queries
    plan: Any
    targets: Tensor | None
    view: GraphView
    readings: Tensor | None = None  # the teacher's, for the loss alone

    def run(self, forward: Callable[[Queries, Any], Output], memory: NodeMemory | None) -> Output:
        """Scores first, and writes after."""
        if memory is not None:
            memory.open_window(self.batch.window)
        self.view.complete(memory)
        output = forward(self.queries, self.plan)
        if memory is not None and output.writes is not None:
            memory.stage(self.batch.events, self.events, output.writes)
        return output


@dataclass(frozen=True)
class Feed:
    workspace: Workspace
    stream: Stream
    world: World  # the workers that share each batch
    candidates: Callable[[Tensor], Tensor] | None  # None when events are only replayed
    epoch: int = -1  # evaluation fixes it
    sources: Callable[[Tensor], Tensor] | None = None  # in place of the events' own
    readings: Callable[[Tensor], Tensor] | None = None

    def over(self, batches: Iterable[EventBatch]) -> Iterator[Inputs]:
        # Unless it emulates a device, a CPU does without: a thread would compete with the step for its cores.
        if self.world.device.type == "cpu" and not self.workspace.config.memory.device:
            return map(self.prepare, batches)
        return ahead(self.prepare, batches)

    def prepare(self, batch: EventBatch) -> Inputs:
        workspace, stream, device = self.workspace, self.stream, self.world.device
        share = batch.events[self.world.share(len(batch.events))]
        events = share if len(share) else batch.filler
        candidates = self.candidates(events) if self.candidates else stream.dst[events, None]
        queries = Queries.of(
            self.sources(events) if self.sources else stream.src[events],
            candidates,
            stream.time[events],
            share_columns=workspace.model.independent,
            scored=self.candidates is not None,
        )
        view = GraphView(
            stream, workspace.node_table, workspace.event_table, (workspace.config.train.seed, self.epoch)
        )
        planned = (queries, workspace.model.plan(view, queries), workspace.task.targets(events))
        view.prefetch()
        queries, plan, targets = planned if device.type == "cpu" else to_device(planned, device)
        readings = self.readings(events).to(device) if self.readings else None
        return Inputs(batch, share, queries, plan, targets, view, readings)


def ahead(prepare: Callable[[EventBatch], T], batches: Iterable[EventBatch]) -> Iterator[T]:
    """`map`, with the next results being made in another thread."""
    with ThreadPoolExecutor(1) as thread:
        waiting: deque[Future[T]] = deque()
        for batch in batches:
            waiting.append(thread.submit(prepare, batch))
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()


def to_device(value: Any, device: torch.device) -> Any:
    """Frozen dataclasses are copied. Others are changed in place, since the view has yet to fill them in."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, tuple | list):
        return type(value)(to_device(item, device) for item in value)
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if not is_dataclass(value):
        return value
    moved = copy(value) if vars(type(value))["__dataclass_params__"].frozen else value
    vars(moved).update(to_device(vars(value), device))
    return moved
