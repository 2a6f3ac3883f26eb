"""In a large batch of a skewed graph, thousands of slots read one row, whose gradient is then a long sum."""

import pytest
import torch

from dytag_dist.config import with_changes
from dytag_dist.graph.batches import EventBatch
from dytag_dist.sizing.hardware import autocast
from tests.support.gpu import ON_GPU
from tests.support.runs import open_workspace, tiny_config
from tests.support.scoring import inputs_for, loss_of
from tests.support.streams import random_events, write_stream

BATCH = 2048


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return write_stream(tmp_path_factory.mktemp("skewed") / "data", *random_events(3000, 300, timestamps=30))


def gradients(config):
    """Of the matrices. A lone gain's gradient is a sum that cancels, so bf16 itself moves it far."""
    workspace = open_workspace(config)
    model, task, group = workspace.model, workspace.task, workspace.group
    loader = workspace.loader(lambda events: task.training_candidates(events, 0))
    inputs = inputs_for(loader, EventBatch(torch.arange(3000 - BATCH, 3000), 0))
    with autocast(config.train.precision, group.device):
        output = inputs.run(model, None)
    loss_of(workspace, inputs, output).backward()
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.dim() > 1}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("moment_pair", {"model.hidden": 64}),
        *((name, {"model.neighbors": 10}) for name in ("moment_pair", "moment", "graphmixer")),
    ],
    ids=["spread", "pairwise", "moment", "graphmixer"],
)
def test_gradients_in_bf16_are_near_those_in_fp32(model, changes, on_gpu, skewed, tmp_path):
    config = tiny_config(skewed, tmp_path, model, {"model.dim": 16} | changes)
    expected = gradients(config)
    with on_gpu():
        found = gradients(with_changes(config, ON_GPU | {"train.precision": "bf16"}))
    errors = {name: float((found[name] - value).norm() / value.norm()) for name, value in expected.items()}
    bound = (
        0.12 if "model.hidden" in changes else 0.06
    )  # under a softmax, the candidates' parts nearly cancel
    assert max(errors.values()) < bound, sorted(errors.items(), key=lambda each: -each[1])[:3]
