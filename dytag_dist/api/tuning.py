"""Searching for a model's best settings."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dytag_dist.api.console import console
from dytag_dist.api.encoding import encode
from dytag_dist.api.settings import Settings, make_config
from dytag_dist.api.training import train
from dytag_dist.cluster.session import check_paths, ray_session
from dytag_dist.errors import Preempted, RunError
from dytag_dist.experiments.tracking import tracked_study
from dytag_dist.experiments.tuning.folder import Trial, leader
from dytag_dist.experiments.tuning.plan import StudyPlan
from dytag_dist.experiments.tuning.study import Study
from dytag_dist.experiments.tuning.winner import prepare_winner
from dytag_dist.runs.lease import lease
from dytag_dist.runs.run_folder import RunFolder

logger = logging.getLogger(__name__)


def tune(settings: Settings, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Runs or resumes a study, and trains its winner. Returns `result.json`, and the folder as `study`."""
    plan = StudyPlan(make_config(settings, changes))
    with lease(plan.folder.location) as held, ExitStack() as cluster:
        with console() as control:
            study = Study(plan, held, control)
            with tracked_study(plan.config, plan.folder):
                try:
                    if study.trials_left:
                        _search(study, cluster)
                finally:
                    study.close()
            if control.should_stop():
                raise Preempted("stopped on request; the same command continues the study")
        result = _train_winner(study, _winner(study))
    return {"study": plan.folder.location.url, **result}


def _search(study: Study, stack: ExitStack) -> None:
    """Leaves the cluster up, since the winner may need it."""
    config, tune = study.plan.config, study.settings
    logger.info("searching %s: %d trials to go", ", ".join(tune.dimensions), study.trials_left)
    study.folder.result_file.remove()
    for each in study.plan.encodings():
        encode(each)
    from dytag_dist.cluster.tune.pool import run_in_parallel

    stack.enter_context(ray_session(config.cluster))
    check_paths(config.cluster, [config.data.path], [study.folder.location.url])
    run_in_parallel(study, study.trials_left, config.cluster, tune.parallel, tune.gpus)


def _winner(study: Study) -> Trial:
    trials = study.trials()
    if winner := leader(trials):
        return winner
    if trials and all(trial.state == "failed" for trial in trials):
        raise RunError(f"every trial failed; the first: {trials[0].note}")
    raise RunError(f"no trial had a result within tune.minutes={study.settings.minutes:g}; allow more")


def _train_winner(study: Study, winner: Trial) -> dict[str, Any]:
    folder = study.folder
    logger.info("trial %d wins (%s)", winner.number, winner.settings)
    config = prepare_winner(study, winner)
    metrics = RunFolder(folder.best_run).metrics() or train(config)
    result = {
        "trial": winner.number,
        "params": winner.params,
        "value": winner.value,
        "metrics": {name: value for name, value in metrics.items() if name != "run"},
    }
    study.delete_losers()  # once more, since a stopped trial's workers may have written as they ended
    if not folder.trial_runs.names():
        folder.trial_runs.remove()
    folder.result_file.write_json(result)
    return result
