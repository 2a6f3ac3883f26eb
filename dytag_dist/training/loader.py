"""From batches of events to model inputs: the stage that needs no weights, and so can run ahead."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import Stream
from dytag_dist.models.base import Output
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import SideStream, moved, to_device
from dytag_dist.store.view import GraphView
from dytag_dist.training.workspace import Workspace

T = TypeVar("T")
EVALUATION_EPOCH = -1  # fixed, so that every evaluation draws the same neighbours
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
class BatchLoader:
    workspace: Workspace
    stream: Stream
    group: WorkerGroup  # the workers that share each batch
    candidates: Callable[[Tensor], Tensor] | None  # None when events are only replayed
    epoch: int = EVALUATION_EPOCH
    sources: Callable[[Tensor], Tensor] | None = None  # in place of the events' own
    readings: Callable[[Tensor], Tensor] | None = None

    def over(self, batches: Iterable[EventBatch]) -> Iterator[Inputs]:
        if self.group.device.type == "cuda":
            return self._on_side_stream(batches)
        # Unless it emulates a device, a CPU does without: a thread would compete with the step for its cores.
        if self.group.device.type == "cpu" and not self.workspace.config.memory.device:
            return map(self.prepare, batches)
        return ahead(self.prepare, batches)

    def prepare(self, batch: EventBatch) -> Inputs:
        workspace, stream, device = self.workspace, self.stream, self.group.device
        share = batch.events[self.group.share(len(batch.events))]
        events = share if len(share) else batch.filler
        candidates = self.candidates(events) if self.candidates else stream.dst[events, None]
        queries = Queries.of(
            self.sources(events) if self.sources else stream.src[events],
            candidates,
            stream.time[events],
            share_columns=workspace.model.independent,
            scored=self.candidates is not None,
        )
        sampled, seed = workspace.device_streams.get(stream.index, stream), workspace.config.train.seed
        view = GraphView(sampled, workspace.node_table, workspace.event_table, (seed, self.epoch))
        if sampled is stream:
            plan = workspace.model.plan(view, queries)
        else:
            queries = to_device(queries, device)
            with device:  # so that a plan need not say where its new tensors go
                plan = workspace.model.plan(view, queries)
        view.prefetch()
        planned = (queries, plan, workspace.task.targets(events))
        queries, plan, targets = planned if device.type == "cpu" else to_device(planned, device)
        readings = moved(self.readings(events), device) if self.readings else None
        return Inputs(batch, share, queries, plan, targets, view, readings)

    def _on_side_stream(self, batches: Iterable[EventBatch]) -> Iterator[Inputs]:
        # The thread has to end before the streams join.
        with (
            SideStream(self.group.device) as side,
            closing(ahead(partial(side.make, self.prepare), batches)) as made,
        ):
            yield from map(side.take, made)


def ahead(prepare: Callable[[EventBatch], T], batches: Iterable[EventBatch]) -> Generator[T, None, None]:
    """`map`, with the next results being made in another thread."""
    with ThreadPoolExecutor(1) as thread:
        waiting: deque[Future[T]] = deque()
        for batch in batches:
            waiting.append(thread.submit(prepare, batch))
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()
