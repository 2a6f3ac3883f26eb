"""What the loop expects of a strategy, and what the strategies share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dytag_dist.config.training import TrainConfig
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output

Tensors = dict[str, Tensor]
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Strategy:
    """Every method is a collective. State is keyed by parameter name, so it suits every strategy.

    This one serves a model with nothing to learn: its losses are logged, and its state advances.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def forward(self, queries: Queries, plan: Any) -> Output:
        return self.model(queries, plan)

    def step(self, loss: Tensor, lr: float) -> Tensor:
        """One update from the sum of the workers' losses. Returns the gradient's norm before clipping."""
        return torch.zeros_like(loss)

    def weights(self) -> Tensors:
        """A host copy of the model's state dict."""
        return host_copy(self.model.state_dict())

    def optimizer_state(self) -> Tensors:
        """Host copies of `PARAMETER/exp_avg`, `PARAMETER/exp_avg_sq` and `PARAMETER/step`."""
        return {}

    def close(self) -> None:
        """Frees what outlives the object. Not a collective."""


def new_optimizer(parameters: Iterable[Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)


def trainable(model: Model) -> Tensors:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def host_copy(tensors: Tensors) -> Tensors:
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
