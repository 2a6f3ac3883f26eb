"""DDP; with one worker, plain PyTorch."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dytag_dist.config import Config
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.queries import Queries
from dytag_dist.models.base import Model, Output
from dytag_dist.training.strategies.base import (
    MOMENTS,
    Strategy,
    Tensors,
    host_copy,
    new_optimizer,
    trainable,
)


class DataParallel(Strategy):
    def __init__(self, model: Model, group: WorkerGroup, state: Tensors, config: Config) -> None:
        super().__init__(model)
        self.group, self.parameters, self.clip_norm = group, trainable(model), config.train.clip_norm
        self.module: nn.Module = model
        if group.size > 1:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                # Unless the size is named, the first bucket is small, and a small model needs two exchanges.
                self.module = DistributedDataParallel(
                    model, broadcast_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb=25
                )
        self.optimizer = new_optimizer(self.parameters.values(), config.train)
        self.moments = {key: value.to(group.device) for key, value in state.items()}
        for name, value in self.parameters.items():  # the optimizer updates these in place
            self.optimizer.state[value] = {moment: self.moments[f"{name}/{moment}"] for moment in MOMENTS}

    def forward(self, queries: Queries, plan: Any) -> Output:
        return self.module(queries, plan)

    def step(self, loss: Tensor, lr: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        (loss * self.group.size).backward()  # DDP averages
        gradients = [value.grad for value in self.parameters.values() if value.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.clip_norm, norm)
        self.optimizer.step()
        return norm

    def optimizer_state(self) -> Tensors:
        return host_copy(self.moments)
