"""From batches of events to model inputs: the stage that needs no weights, and so can run ahead."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import Stream
from dytag_dist.models.base import Model, Output
from dytag_dist.models.inputs import EVALUATION_EPOCH, Forward, ModelInputs, prepare_inputs
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import SideStream, to_device
from dytag_dist.store.view import InputTables

T = TypeVar("T")
PerEvent = Callable[[Tensor], Tensor]  # from event numbers to a row for each
_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class WorkerBatch(ModelInputs):
    """One worker's part of a batch.

    A worker whose share is empty computes a filler event that counts for nothing, so that it still calls
    every module and joins every collective.
    """

    batch: EventBatch
    events: Tensor  # its share
    targets: Tensor | None
    teacher_vectors: Tensor | None  # for the loss alone

    def run(self, forward: Forward, memory: NodeMemory | None) -> Output:
        """Scores first, and writes after."""
        if memory is not None:
            memory.open_window(self.batch.window)
        output = self.score(forward, memory)
        if memory is not None and output.writes is not None:
            memory.stage(self.batch.events, self.events, output.writes)
        return output


@dataclass(frozen=True)
class BatchLoader:
    config: Config
    model: Model
    tables: InputTables
    stream: Stream
    group: WorkerGroup  # the workers that share each batch
    candidates: PerEvent | None = None  # None when events are only replayed
    epoch: int = EVALUATION_EPOCH
    sources: PerEvent | None = None  # in place of the events' own
    targets: Callable[[Tensor], Tensor | None] | None = None
    teacher: PerEvent | None = None

    def over(self, batches: Iterable[EventBatch], memory: NodeMemory | None = None) -> Iterator[WorkerBatch]:
        if self.group.device.type == "cuda":
            return self._on_side_stream(batches)
        # Unless it emulates a device, a CPU does without: a thread would compete with the step for its cores.
        if self.group.device.type == "cpu" and not self.config.memory.device:
            return map(self.prepare, batches)
        return ahead(self.prepare, batches)

    def prepare(self, batch: EventBatch) -> WorkerBatch:
        stream, share = self.stream, batch.events[self.group.share(len(batch.events))]
        events = share if len(share) else batch.filler
        queries = Queries.of(
            self.sources(events) if self.sources else stream.src[events],
            self.candidates(events) if self.candidates else stream.dst[events, None],
            stream.time[events],
            share_columns=self.model.independent,
            scored=self.candidates is not None,
        )
        inputs = prepare_inputs(self.model, queries, stream, self.tables, self.config.train.seed, self.epoch)
        wanted = [read(events) if read else None for read in (self.targets, self.teacher)]
        return WorkerBatch(
            inputs.queries, inputs.plan, inputs.view, batch, share, *to_device(wanted, self.group.device)
        )

    def _on_side_stream(self, batches: Iterable[EventBatch]) -> Iterator[WorkerBatch]:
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
