"""Scoring periods of the stream with frozen weights, always in fp32."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.graph.batches import as_tensor
from dytag_dist.models.base import Output
from dytag_dist.runs.checkpoints import Checkpoint
from dytag_dist.store.memory import NodeMemory
from dytag_dist.tasks.base import Metrics
from dytag_dist.training.extra_pairs import ExtraScorer, Outcomes
from dytag_dist.training.loader import BatchLoader, WorkerBatch
from dytag_dist.training.workspace import Workspace


class Evaluator:
    """Evaluates the weights that `workspace.model` holds. Every method is a collective."""

    def __init__(self, workspace: Workspace, coordinator: Coordinator) -> None:
        self.workspace, self.coordinator = workspace, coordinator

    def final_figures(self, checkpoint: Checkpoint) -> dict[str, Metrics]:
        """From the stored checkpoint alone, so that evaluating it again gives the same figures."""
        workspace, config = self.workspace, self.workspace.config
        workspace.model.load_state_dict(checkpoint.weights())
        carried = config.rules.carries_memory and config.train.groups == 1
        if carried and checkpoint.progress.epoch_step == workspace.epochs().steps:
            if memory := workspace.new_memory():
                checkpoint.restore(memory)
                memory.freeze(workspace.model.eval().message_update)
        else:
            memory = self.replay()
        periods = ("validation", "test") if config.eval.test else ("validation",)
        return {period: self.measure(period, memory) for period in periods}

    def replay(self, start: int = 0) -> NodeMemory | None:
        """Fresh memory, brought from event `start` to the end of the training period."""
        workspace = self.workspace
        events: Tensor | range = workspace.splits.periods["train"][start:]
        stream = workspace.stream
        if workspace.config.rules.carries_memory:  # so as training would have left it
            events, stream = workspace.splits.train_events, workspace.train_stream
            events = events[int(torch.searchsorted(events, start)) :]
        if (memory := workspace.new_memory(start=start, stream=stream)) is None:
            return None
        memory.freeze(workspace.model.eval().message_update)
        for _ in self.outputs(workspace.loader(None, stream=stream), events, memory, "replay"):
            pass
        return memory

    def measure(
        self, period: str, memory: NodeMemory | None, limit: int | None = None, *, selecting: bool = False
    ) -> Metrics:
        """`memory` has reached the period's start, and is carried through its first `limit` events."""
        task, events = self.workspace.task, self.workspace.splits.periods[period][:limit]
        extras = task.extra_pairs(as_tensor(events), period, selecting=selecting)
        scorers = {name: ExtraScorer(self.workspace, pairs) for name, pairs in extras.items()}
        outcomes = self.outcomes(period, events, memory, scorers.values())
        return task.metrics(
            as_tensor(events), outcomes, {name: each.found() for name, each in scorers.items()}
        )

    def outcomes(
        self, period: str, events: range, memory: NodeMemory | None, scorers: Iterable[ExtraScorer] = ()
    ) -> Tensor:
        workspace, task = self.workspace, self.workspace.task
        loader = workspace.loader(partial(task.evaluation_candidates, period=period))
        outcomes = Outcomes()
        for inputs, output in self.outputs(loader, events, memory, period):
            assert output.logits is not None
            outcomes.add(inputs.events, task.outcomes(output.logits))
            for scorer in scorers:
                scorer.score(inputs.batch, memory)
        return outcomes.gather(workspace.group)

    @torch.no_grad()
    def outputs(
        self, loader: BatchLoader, events: Tensor | range, memory: NodeMemory | None, stage: str
    ) -> Iterator[tuple[WorkerBatch, Output]]:
        model = self.workspace.model.eval()
        schedule = self.workspace.schedule(events, self.workspace.config.eval.batch_size)
        for done, inputs in enumerate(loader.over(schedule, memory), 1):
            yield inputs, inputs.run(model, memory)
            self.coordinator.advance(stage, done, len(schedule))
            self.coordinator.stop_if_asked()
