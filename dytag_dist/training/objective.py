"""The loss of the global batch, as one share for each worker."""

import torch
from torch import Tensor

from dytag_dist.models.base import Model, Output
from dytag_dist.store.world import World
from dytag_dist.tasks.base import Task
from dytag_dist.training.feed import Inputs


def objective(
    model: Model, task: Task, inputs: Inputs, output: Output, batch_events: int, world: World
) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss whose gradients, summed over the workers, are the global batch's; and its terms, for the log."""
    assert output.logits is not None
    weight = bool(len(inputs.events)) / batch_events  # a filler counts for nothing
    shares = inputs.queries.counts * (weight / 2 / output.logits.shape[1])
    local = [task.losses(output.logits.float(), inputs.targets).sum() * weight]
    local += [shares @ values.float() for values in output.statistics.values()]
    if output.imitation is not None and inputs.readings is not None:
        local.append(model.imitation_losses(output.imitation.float(), inputs.readings).sum() * weight)
    mine = torch.cat([value.flatten() for value in local])
    # The value is the global sum, and the gradient is this worker's part of it.
    summed = (mine - mine.detach() + world.sum(mine.detach())).split([value.numel() for value in local])
    loss, *means = (total.view_as(value) for total, value in zip(summed, local, strict=True))
    taught = {"distillation": means.pop()} if len(means) > len(output.statistics) else {}
    penalties = model.penalties(dict(zip(output.statistics, means, strict=True))) | taught
    loss = sum(penalties.values(), loss)
    return loss, {name: value.detach() for name, value in {"loss": loss, **penalties}.items()}
