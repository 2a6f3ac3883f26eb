"""The loss of the global batch, as one share for each worker."""

import torch
from torch import Tensor

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.models.base import Model, Output
from dytag_dist.tasks.base import Task
from dytag_dist.training.loader import WorkerBatch


def objective(
    model: Model, task: Task, inputs: WorkerBatch, output: Output, batch_events: int, group: WorkerGroup
) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss and its terms. Over the workers, its gradients and the terms sum to the global batch's."""
    assert output.logits is not None
    weight = bool(len(inputs.events)) / batch_events  # a filler counts for nothing
    shares = inputs.queries.counts * (weight / 2 / output.logits.shape[1])
    local = [task.losses(output.logits.float(), inputs.targets).sum() * weight]
    local += [shares @ values.float() for values in output.statistics.values()]
    if output.imitation is not None and inputs.teacher_vectors is not None:
        local.append(model.imitation_losses(output.imitation.float(), inputs.teacher_vectors).sum() * weight)
    totals = torch.cat([value.flatten() for value in local])
    if output.statistics:  # only penalties need the global values; the gradient stays this worker's part
        totals = totals - totals.detach() + group.sum(totals.detach())
    summed = totals.split([value.numel() for value in local])
    loss, *means = (total.view_as(value) for total, value in zip(summed, local, strict=True))
    taught = {"distillation": means.pop()} if len(means) > len(output.statistics) else {}
    penalties = model.penalties(dict(zip(output.statistics, means, strict=True))) | taught
    loss = sum(penalties.values(), loss)
    terms = {name: value.detach() for name, value in {"loss": loss, **penalties}.items()}
    return loss, {name: group.once(value) for name, value in terms.items()} if output.statistics else terms
