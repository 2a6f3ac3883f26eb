"""How workers turn their losses into one update."""

import torch

from dytag_dist.config import Config
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.models.base import Model
from dytag_dist.training.strategies.base import MOMENTS, Strategy, Tensors, trainable
from dytag_dist.training.strategies.ddp import DataParallel
from dytag_dist.training.strategies.zero import ZeRO


def build_strategy(config: Config, model: Model, group: WorkerGroup, optimizer_state: Tensors) -> Strategy:
    """`model` already holds the weights to start from. A new run's `optimizer_state` is empty."""
    if not trainable(model):
        return Strategy(model)
    if config.train.compile:
        model.compile(dynamic=True)  # every batch has its own numbers of distinct rows
    state = optimizer_state or {
        f"{name}/{moment}": torch.zeros(() if moment == "step" else value.shape)
        for name, value in trainable(model).items()
        for moment in MOMENTS
    }
    return (ZeRO if config.cluster.strategy == "deepspeed" else DataParallel)(model, group, state, config)
