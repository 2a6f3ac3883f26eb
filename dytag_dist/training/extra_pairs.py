"""Scoring a task's extra pairs beside the batches of an evaluation."""

from functools import partial

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.batches import EventBatch
from dytag_dist.graph.queries import Questions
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


def extra_questions(workspace: Workspace, pairs: ExtraPairs, events: Tensor) -> Questions:
    """Asked from the same end as the events' own pairs."""
    src, dst = pairs.sources(events), pairs.candidates(events)
    if workspace.config.task.rank == "source":
        return Questions.of(dst[:, 0], src[:, None], reverse=True)
    return Questions.of(src, dst)


class ExtraScorer:
    """Memory is frozen within a window, so a batch can be scored again against it."""

    def __init__(self, workspace: Workspace, pairs: ExtraPairs) -> None:
        self.workspace, self.outcomes = workspace, Outcomes()
        self.loader = workspace.loader(partial(extra_questions, workspace, pairs))

    @torch.no_grad()
    def score(self, batch: EventBatch, memory: NodeMemory | None) -> None:
        """`memory` has the batch's window open, and nothing is written to it. A collective."""
        for inputs in self.loader.over([batch], memory):
            logits = inputs.score(self.workspace.model).logits
            assert logits is not None
            self.outcomes.add(inputs.events, self.workspace.task.outcomes(logits))
