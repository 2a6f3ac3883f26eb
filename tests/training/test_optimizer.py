"""The rate, weight decay and clipping, against torch's own."""

from copy import deepcopy

import pytest
import torch
from torch.optim import lr_scheduler

import dytag_dist as dytag
from dytag_dist.config.training import TrainConfig
from dytag_dist.errors import RunError
from dytag_dist.training.schedule import learning_rate
from dytag_dist.training.strategies import build_strategy
from tests.support.runs import open_workspace, step_values, tiny_config, train
from tests.support.scoring import objective_of


@pytest.mark.parametrize(
    "limits", [{"epochs": 2}, {"epochs": 9, "max_steps": 12}, {"epochs": 2, "max_steps": 99}]
)
@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("constant", lambda optimizer: lr_scheduler.ConstantLR(optimizer, factor=1)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=9)),
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=9)),
    ],
)
def test_the_rate_rises_and_then_falls_by_the_first_limit(schedule, decay, limits):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    scheduler, expected = decay(optimizer), [0.1, 0.2, 0.3]
    for _ in range(9):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    config = TrainConfig(
        lr=0.2, batch_size=400, lr_batch_size=100, warmup_steps=4, schedule=schedule, **limits
    )
    assert [learning_rate(config, step, epoch_steps=6) for step in range(1, 13)] == pytest.approx(expected)


def test_steps_equal_those_of_a_plain_loop(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, changes={"train": {"weight_decay": 0.5, "clip_norm": 3.0}})
    workspace = open_workspace(config)
    ours, plain = workspace.model, deepcopy(workspace.model)
    strategy = build_strategy(config, ours, objective_of(workspace), "fp32", {})
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1, weight_decay=0.5)
    norms = []
    for scale in (10, 0.001, 1):
        losses = [scale * sum(weight.exp().sum() for weight in each.parameters()) for each in (ours, plain)]
        optimizer.zero_grad()
        losses[1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 3.0))
        optimizer.step()
        torch.testing.assert_close(strategy.update(losses[0], 0.1), norms[-1])
    assert min(norms) < 3 < max(norms)
    torch.testing.assert_close(strategy.weights(), plain.state_dict())


def test_a_decay_reaches_the_run_and_fixes_its_length(small_dataset, tmp_path):
    short = {"train.max_steps": 4, "eval.enabled": False}
    constant = tiny_config(small_dataset, tmp_path / "constant", changes=short)
    decaying = tiny_config(small_dataset, tmp_path / "linear", changes=short | {"train.schedule": "linear"})
    for config in (constant, decaying):
        train(config)
    assert (step_values(constant)[:, 0] == step_values(decaying)[:, 0]).tolist() == [True, True, False, False]
    for change in ({"train.max_steps": 8}, {"train.epochs": 1}):
        with pytest.raises(RunError, match=r"linear decay by train\.epochs=2 and train\.max_steps=4"):
            dytag.train(decaying, change)
