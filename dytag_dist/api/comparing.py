"""Comparing models or variants over datasets and seeds."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from dytag_dist.api.console import console
from dytag_dist.api.encoding import encode
from dytag_dist.api.settings import Settings, make_config
from dytag_dist.cluster.session import check_paths, on_users_cluster, ray_session
from dytag_dist.config import Config
from dytag_dist.errors import Preempted
from dytag_dist.experiments.comparing.grid import Grid
from dytag_dist.experiments.comparing.plan import ComparisonPlan
from dytag_dist.experiments.comparing.results import ComparisonFolder, Results
from dytag_dist.experiments.comparing.running import Comparison
from dytag_dist.experiments.reporting.comparison_tables import table_files
from dytag_dist.runs.guarded import Guard, GuardedLocation
from dytag_dist.runs.lease import lease
from dytag_dist.storage import Location

logger = logging.getLogger(__name__)

DEFAULT_FOLDER = "runs/comparison"


def compare(settings: Settings, changes: Mapping[str, Any] | None = None) -> Results:
    """Runs or resumes a comparison, and writes its tables. Returns each run's figures as `cells`.

    A run that fails raises nothing: it is listed in `failed`, with its `error`.
    """
    config = make_config(settings, changes)
    grid, location = Grid(config), comparison_location(config)
    with lease(location) as held, console() as control:
        folder = ComparisonFolder(GuardedLocation(location.url, Guard(held, config.run.max_outage)))
        folder.exists()
        plan = ComparisonPlan(grid, folder)
        _save(folder, plan.results)
        folder.write_config(config)
        logger.info("%d runs, of which %d are left", len(plan.runs), len(plan.waiting))
        comparison = Comparison(plan, held, control, partial(_save, folder))
        try:
            comparison.prepare(encode)
            _run(comparison, config)
        finally:
            comparison.close()
        if control.should_stop():
            raise Preempted("stopped on request; the same command continues the comparison")
    return plan.results


def comparison_location(config: Config) -> Location:
    return Location(config.run.dir or DEFAULT_FOLDER)


def _run(comparison: Comparison, config: Config) -> None:
    cluster, settings, left = config.cluster, config.compare, len(comparison.waiting)
    if not left or comparison.should_stop():
        return
    if 1 in (settings.parallel, left) and cluster.workers == 1 and not on_users_cluster(cluster):
        comparison.run_here()
        return
    from dytag_dist.cluster.tune.pool import run_in_parallel

    datasets = sorted({run.config.data.path for run in comparison.plan.waiting})
    with ray_session(cluster):
        check_paths(cluster, datasets, [comparison.plan.folder.location.url])
        run_in_parallel(comparison, left, cluster, settings.parallel, settings.gpus)


def _save(folder: ComparisonFolder, results: Results) -> None:
    folder.write(results)
    for name, content in table_files(results).items():
        (folder.location / name).write_bytes(content.encode())
