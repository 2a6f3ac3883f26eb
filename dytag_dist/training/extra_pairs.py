"""Scoring a task's extra pairs beside the batches of an evaluation, a bounded number at a time."""

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import EventBatch
from dytag_dist.store.memory import NodeMemory
from dytag_dist.tasks.base import ExtraPairs
from dytag_dist.training.workspace import Workspace

_BATCHES_BETWEEN_READS = 32  # reading outcomes waits for the device


class Outcomes:
    """What this worker has found for its shares of some batches."""

    def __init__(self) -> None:
        self.events: list[Tensor] = []
        self.values: list[Tensor] = []
        self._unread: list[Tensor] = []

    def add(self, events: Tensor, values: Tensor) -> None:
        self.events.append(events)
        self._unread.append(values[: len(events)])  # without the filler
        if len(self._unread) == _BATCHES_BETWEEN_READS:
            self._read()

    def gather(self, group: WorkerGroup) -> Tensor:
        """All workers' values, in the order of their events. A collective."""
        self._read()
        shares = group.gather((torch.cat(self.events).numpy(), torch.cat(self.values).numpy()))
        events, values = (torch.cat(list(map(torch.from_numpy, part))) for part in zip(*shares, strict=True))
        return values[events.argsort()]

    def _read(self) -> None:
        if self._unread:
            self.values.append(torch.cat(self._unread).cpu())
            self._unread = []


class ExtraScorer:
    """Memory is frozen within a window, so any part of a batch can be scored again against it."""

    def __init__(self, workspace: Workspace, pairs: ExtraPairs) -> None:
        self.workspace, self.pairs, self.outcomes = workspace, pairs, Outcomes()
        self.loader = workspace.loader(pairs.candidates, sources=pairs.sources)
        self.size = max(1, 2 * workspace.config.eval.batch_size // pairs.width)

    @torch.no_grad()
    def score(self, batch: EventBatch, memory: NodeMemory | None) -> None:
        """`memory` has the batch's window open, and nothing is written to it. A collective."""
        first, end = torch.searchsorted(self.pairs.events, batch.events[[0, -1]] + torch.arange(2)).tolist()
        events = self.pairs.events[first:end]
        parts = (events[start : start + self.size] for start in range(0, len(events), self.size))
        for inputs in self.loader.over((EventBatch(part, batch.window) for part in parts), memory):
            logits, queries = inputs.score(self.workspace.model, memory).logits, inputs.queries
            assert logits is not None
            self.outcomes.add(inputs.events, self.pairs.outcomes(logits, queries.nodes[queries.dst.queries]))

    def found(self) -> tuple[Tensor, Tensor]:
        return self.pairs.events, self.outcomes.gather(self.workspace.group)
