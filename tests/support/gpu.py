"""Pairs of runs that differ only in their device."""

from contextlib import nullcontext

from dytag_dist.models.registry import model_class
from tests.support.runs import (
    assert_same_figures,
    assert_same_steps,
    figures,
    step_values,
    tiny_config,
    train,
)
from tests.support.simulated_gpu import simulated_gpu

ON_GPU = {"cluster.device": "cuda"}


def short_config(dataset, run, model, changes=None):
    """Four steps, of which the last reads what the others wrote."""
    short = {"train.batch_size": 45, "train.epochs": 1, "eval.batch_size": 60}
    if "window" in model_class(model).Settings.model_fields:
        short["model.window"] = 45
    return tiny_config(dataset, run, model, short | (changes or {}))


def train_on(kind, config):
    """Module-level, so that workers can run it."""
    with simulated_gpu() if kind == "simulated" else nullcontext():
        return train(config)


def assert_same_run(config, metrics, expected_config, expected):
    assert (metrics["device"], expected["device"]) == ("cuda", "cpu")
    assert_same_steps(step_values(config), step_values(expected_config))
    assert_same_figures(figures(metrics), figures(expected))
