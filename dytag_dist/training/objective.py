"""The loss of the global batch, as one share for each worker."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output
from dytag_dist.tasks.base import Task
from dytag_dist.training.loader import LossInputs


@dataclass(frozen=True)
class LossShare:
    """One worker's parts of the global batch's means."""

    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]  # the model's, whose penalties need every worker's parts

    def to_sum(self) -> Tensor | None:
        """What the workers have to add up before the loss is known."""
        parts = [value.detach().flatten() for value in self.statistics.values()]
        return torch.cat(parts) if parts else None


@dataclass(frozen=True)
class Objective:
    """In two halves, with the one collective between them."""

    model: Model
    task: Task
    group: WorkerGroup

    def share(
        self, queries: Queries, output: Output, inputs: LossInputs, batch_events: Tensor | int
    ) -> LossShare:
        assert output.logits is not None
        weights = inputs.real / batch_events
        logits = output.logits.float()
        own = self.model.losses(logits, inputs.targets)
        losses = {"task": (self.task.losses(logits, inputs.targets) if own is None else own) @ weights}
        if output.imitation is not None and inputs.teacher_vectors is not None:
            imitated = self.model.imitation_losses(output.imitation.float(), inputs.teacher_vectors)
            losses["distillation"] = imitated @ weights
        ends = queries.counts * (weights[0] / (2 * output.logits.shape[1])) if output.statistics else weights
        return LossShare(losses, {name: ends @ values.float() for name, values in output.statistics.items()})

    def loss(self, share: LossShare, summed: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """A loss and its terms. Over the workers, its gradients and the terms sum to the global batch's."""
        own = share.statistics
        totals = () if summed is None else summed.split([value.numel() for value in own.values()])
        # The value is the global batch's, and the gradient this worker's part.
        means = {
            name: own[name] - own[name].detach() + total.view_as(own[name])
            for name, total in zip(own, totals, strict=True)
        }
        penalties = self.model.penalties(means)
        terms = {
            name: self.group.once(value.detach()) if own else value.detach()
            for name, value in penalties.items()
        }
        terms |= {name: value.detach() for name, value in share.losses.items()}
        task = terms.pop("task")
        loss = reduce(torch.add, [*share.losses.values(), *penalties.values()])
        return loss, {"loss": reduce(torch.add, terms.values(), task), **terms}
