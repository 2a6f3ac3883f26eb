"""Scores of chosen events under a workspace's present weights."""

import torch

from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.training.evaluator import Evaluator
from dytag_dist.training.objective import Objective
from tests.support.runs import open_workspace


def evaluator(workspace):
    return Evaluator(workspace, Coordinator(Control(), workspace.group))


def true_pair_scores(workspace, events=None):
    return true_pair_logits(workspace, events)[:, 0]


def true_pair_logits(workspace, events=None):
    """The logits of every event's true pair, from empty memory at the stream's start."""
    events = range(workspace.graph.events) if events is None else events
    loader = workspace.loader(lambda ids: workspace.stream.dst[ids, None])
    outputs = evaluator(workspace).outputs(loader, events, workspace.new_memory(start=events[0]), "test")
    return torch.cat([output.logits[:, 0] for _, output in outputs])


def validation(workspace):
    return evaluator(workspace).measure("validation", evaluator(workspace).replay())


def validation_of(config):
    """Here, so that workers never import scikit-learn."""
    return validation(open_workspace(config))


def inputs_for(loader, batch, memory=None):
    (inputs,) = loader.over([batch], memory)
    return inputs


def objective_of(workspace, group=None):
    return Objective(workspace.model, workspace.task, group or workspace.group)


def loss_of(workspace, inputs, output):
    objective = objective_of(workspace)
    share = objective.share(inputs.queries, output, inputs.loss_inputs, len(inputs.events))
    return objective.loss(share, share.to_sum())[0]
