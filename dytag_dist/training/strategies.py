"""How workers turn their losses into one update."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adam import adam

from dytag_dist.config import Config
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output

Tensors = dict[str, Tensor]
MOMENTS = ("exp_avg", "exp_avg_sq", "step")
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Strategy(ABC):
    """Every method is a collective. State is keyed by parameter name, so it suits every strategy."""

    @abstractmethod
    def forward(self, queries: Queries, plan: Any) -> Output: ...

    @abstractmethod
    def step(self, loss: Tensor, lr: float) -> Tensor:
        """One Adam step on the sum of the workers' losses. Returns the gradient's norm."""

    @abstractmethod
    def weights(self) -> Tensors:
        """A host copy of the model's state dict."""

    @abstractmethod
    def optimizer_state(self) -> Tensors:
        """Host copies of `PARAMETER/exp_avg`, `PARAMETER/exp_avg_sq` and `PARAMETER/step`."""

    def close(self) -> None:  # noqa: B027
        """Frees what outlives the object. Not a collective."""


class DataParallel(Strategy):
    """DDP; with one worker, plain PyTorch."""

    def __init__(self, model: Model, world: WorkerGroup, optimizer_state: Tensors) -> None:
        self.model, self.world = model, world
        self.parameters = trainable(model)
        self.module: nn.Module = model
        if world.size > 1:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                # Unless the size is named, the first bucket is small, and a small model needs two exchanges.
                self.module = DistributedDataParallel(
                    model, broadcast_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb=25
                )
        self.moments = {key: value.to(world.device) for key, value in optimizer_state.items()}
        for name, value in () if optimizer_state else self.parameters.items():
            zeros = (torch.zeros_like(value), torch.zeros_like(value), value.new_zeros(()))
            self.moments |= {f"{name}/{moment}": zero for moment, zero in zip(MOMENTS, zeros, strict=True)}

    def forward(self, queries: Queries, plan: Any) -> Output:
        return self.module(queries, plan)

    def step(self, loss: Tensor, lr: float) -> Tensor:
        self.model.zero_grad()
        (loss * self.world.size).backward()  # DDP averages
        gradients = {name: value.grad for name, value in self.parameters.items() if value.grad is not None}
        moments = [[self.moments[f"{name}/{moment}"] for name in gradients] for moment in MOMENTS]
        adam_step([self.parameters[name] for name in gradients], moments, lr)
        return nn.utils.get_total_norm(gradients.values(), foreach=True)

    def weights(self) -> Tensors:
        return host_copy(self.model.state_dict())

    def optimizer_state(self) -> Tensors:
        return host_copy(self.moments)


class Weightless(Strategy):
    """For a model with nothing to learn: its losses are logged, and its state advances."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def forward(self, queries: Queries, plan: Any) -> Output:
        return self.model(queries, plan)

    def step(self, loss: Tensor, lr: float) -> Tensor:
        return torch.zeros_like(loss)

    def weights(self) -> Tensors:
        return host_copy(self.model.state_dict())

    def optimizer_state(self) -> Tensors:
        return {}


def trainable(model: Model) -> Tensors:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


@torch.no_grad()
def adam_step(parameters: list[Tensor], moments: list[list[Tensor]], lr: float) -> None:
    """By torch's function, because its optimizer class takes seconds to import the compiler."""
    first, second, steps = moments
    gradients = [value.grad for value in parameters if value.grad is not None]
    adam(parameters, gradients, first, second, [], steps, fused=True, lr=lr, **_ADAM)


def host_copy(tensors: Tensors) -> Tensors:
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}


def build_strategy(config: Config, model: Model, world: WorkerGroup, optimizer_state: Tensors) -> Strategy:
    """`model` already holds the weights to start from."""
    if not trainable(model):
        return Weightless(model)
    if config.train.compile:
        model.compile(dynamic=True)  # every batch has its own numbers of distinct rows
    if config.cluster.strategy == "deepspeed":
        from dytag_dist.training.deepspeed_strategy import ZeRO

        return ZeRO(model, world, optimizer_state, config.cluster)
    return DataParallel(model, world, optimizer_state)
