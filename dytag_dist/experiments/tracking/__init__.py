"""Metrics for MLflow or Weights & Biases.

A thread reads what a run or study has written to its folder, and sends what is new. So training never waits
for a tracker, and whatever an outage held back follows later.
"""

from dytag_dist.experiments.tracking.following import tracked_run, tracked_study

__all__ = ["tracked_run", "tracked_study"]
