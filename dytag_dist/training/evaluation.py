"""Scoring periods of the stream with frozen weights, always in fp32."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from dytag_dist.graph.batches import as_tensor
from dytag_dist.models.base import Output
from dytag_dist.store.memory import NodeMemory
from dytag_dist.tasks.base import Metrics
from dytag_dist.training.feed import Feed, Inputs
from dytag_dist.training.pacing import Pacer
from dytag_dist.training.workspace import Workspace


class Evaluator:
    """Evaluates the weights that `workspace.model` holds. Every method is a collective."""

    def __init__(self, workspace: Workspace, pacer: Pacer) -> None:
        self.workspace, self.pacer = workspace, pacer

    def replay(self, start: int = 0) -> NodeMemory | None:
        """Fresh memory, brought from event `start` to the end of the training period."""
        workspace = self.workspace
        memory = workspace.new_memory(workspace.world)
        if memory is None:
            return None
        events: Tensor | range = workspace.splits.periods["train"][start:]
        stream = workspace.stream
        if workspace.config.protocol == "published":
            events, stream = workspace.splits.train_events, workspace.train_stream
            events = events[int(torch.searchsorted(events, start)) :]
        for _ in self.outputs(Feed(workspace, stream, workspace.world, None), events, memory, "replay"):
            pass
        return memory

    def measure(self, period: str, memory: NodeMemory | None, limit: int | None = None) -> Metrics:
        """`memory` has reached the period's start, and is carried through its first `limit` events."""
        events = self.workspace.splits.periods[period][:limit]
        return self.workspace.task.metrics(as_tensor(events), self.outcomes(period, events, memory))

    def outcomes(self, period: str, events: range, memory: NodeMemory | None) -> Tensor:
        workspace, task = self.workspace, self.workspace.task
        feed = Feed(
            workspace, workspace.stream, workspace.world, partial(task.evaluation_candidates, period=period)
        )
        scored, outcomes = [], []
        for inputs, output in self.outputs(feed, events, memory, period):
            assert output.logits is not None
            scored.append(inputs.events)
            outcomes.append(task.outcomes(output.logits)[: len(inputs.events)].cpu())
        shares = workspace.world.gather((torch.cat(scored).numpy(), torch.cat(outcomes).numpy()))
        all_events, all_outcomes = (
            torch.cat(list(map(torch.from_numpy, part))) for part in zip(*shares, strict=True)
        )
        return all_outcomes[all_events.argsort()]

    @torch.no_grad()
    def outputs(
        self, feed: Feed, events: Tensor | range, memory: NodeMemory | None, stage: str
    ) -> Iterator[tuple[Inputs, Output]]:
        model = self.workspace.model.eval()
        schedule = self.workspace.schedule(events, self.workspace.config.eval.batch_size)
        for done, inputs in enumerate(feed.over(schedule), 1):
            yield inputs, inputs.run(model, memory)
            self.pacer.advance(stage, done, len(schedule))
            self.pacer.stop_if_asked()
