"""Training and evaluating runs."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from dytag_dist.api.console import console
from dytag_dist.api.encoding import encode
from dytag_dist.cluster.session import on_users_cluster, ray_session
from dytag_dist.config import Config
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.tracking import tracked_run
from dytag_dist.training.checkpoints import best_step
from dytag_dist.training.claim import Claim, claim
from dytag_dist.training.control import Control
from dytag_dist.training.jobs import evaluate_job, train_job
from dytag_dist.training.resolving import (
    PLACE_KEYS,
    differences,
    for_evaluation,
    has_begun,
    require_resumable,
    resolve,
)
from dytag_dist.training.run_folder import RunFolder

logger = logging.getLogger(__name__)
T = TypeVar("T")


def train(config: Config) -> dict[str, Any]:
    """Trains a model, or resumes its run. Returns the content of `metrics.json`, and the folder as `run`."""
    config = resolve(config)
    run = RunFolder(str(config.run.dir))
    metrics = _finished(config, run)  # before the claim, so that a finished run may be read-only
    if metrics is None or config.log.tracker:
        with claim(run.location) as held, tracked_run(config, run):
            metrics = _finished(config, run) or _continue(config, run, held)
    return {"run": run.location.url, **metrics}


def _finished(config: Config, run: RunFolder) -> dict[str, Any] | None:
    """The metrics, if nothing is left to do. Refuses a folder that holds another run."""
    if not has_begun(run):
        return None
    require_resumable(config, run)
    metrics = None if differences(run.config(), config, PLACE_KEYS) else run.metrics()
    if metrics:
        logger.info("%s is already finished", run.location)
    return metrics


def _continue(config: Config, run: RunFolder, held: Claim) -> dict[str, Any]:
    if has_begun(run):
        logger.info("resuming %s", run.location)
    if config.cluster.address:  # a submitted job has been checked already
        from dytag_dist.cluster.nodes import check_paths

        with ray_session(config.cluster):
            check_paths([config.data.path], [run.location.url])
    encode(config)
    return run_job(partial(train_job, config, claim=held), config.cluster)


def evaluate(run: str, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Validation and test figures of a run's best weights. The run is left as it is."""
    folder = RunFolder(run)
    config = for_evaluation(folder, changes or {})
    figures = run_job(partial(evaluate_job, config, best_step(folder)), config.cluster)
    return {"run": folder.location.url, **figures}


def run_job(job: Callable[[Control], T], cluster: ClusterConfig) -> T:
    """In this process if one local worker is enough; else on Ray Train."""
    with console() as control:
        if cluster.workers == 1 and not on_users_cluster(cluster):
            return job(control)
        from dytag_dist.cluster.workers import run_on_workers

        return run_on_workers(job, cluster, control)
