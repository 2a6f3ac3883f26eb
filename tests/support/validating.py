"""Validation figures of untrained weights. Kept here so that workers never import scikit-learn."""

from tests.support.runs import open_workspace
from tests.support.scoring import evaluator


def validation(workspace):
    return evaluator(workspace).measure("validation", evaluator(workspace).replay())


def validation_of(config):
    return validation(open_workspace(config))
