"""How workers turn their losses into one update."""

import torch

from dytag_dist.config import Config
from dytag_dist.models.base import Model
from dytag_dist.sizing.hardware import is_captured, is_padded
from dytag_dist.training.objective import Objective
from dytag_dist.training.strategies.base import MOMENTS, Strategy, Tensors, trainable
from dytag_dist.training.strategies.captured import Captured
from dytag_dist.training.strategies.ddp import DataParallel
from dytag_dist.training.strategies.zero import ZeRO


def build_strategy(
    config: Config, model: Model, objective: Objective, precision: str, optimizer_state: Tensors
) -> Strategy:
    """`model` already holds the weights to start from. A new run's `optimizer_state` is empty."""
    if not trainable(model):
        return Strategy(model, objective, precision)
    device = objective.group.device
    if config.train.compile:
        model.compile(dynamic=not is_padded(config, device))
    state = optimizer_state or {
        f"{name}/{moment}": torch.zeros(() if moment == "step" else value.shape)
        for name, value in trainable(model).items()
        for moment in MOMENTS
    }
    eager = ZeRO if config.cluster.strategy == "deepspeed" else DataParallel
    return (Captured if is_captured(config, device) else eager)(model, objective, precision, state, config)
