"""Scores of chosen events under a workspace's present weights."""

import torch

from dytag_dist.training.control import Control
from dytag_dist.training.evaluation import Evaluator
from dytag_dist.training.feed import Feed
from dytag_dist.training.pacing import Pacer


def evaluator(workspace):
    return Evaluator(workspace, Pacer(Control(), workspace.world))


def true_pair_scores(workspace, events=None):
    return true_pair_logits(workspace, events)[:, 0]


def true_pair_logits(workspace, events=None):
    """The logits of every event's true pair, from empty memory at the stream's start."""
    events = range(workspace.graph.events) if events is None else events
    feed = Feed(workspace, workspace.stream, workspace.world, lambda ids: workspace.stream.dst[ids, None])
    outputs = evaluator(workspace).outputs(feed, events, workspace.new_memory(workspace.world), "test")
    return torch.cat([output.logits[:, 0] for _, output in outputs])
