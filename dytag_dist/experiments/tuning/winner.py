"""Making `best` ready for the winner's full training."""

import logging

from dytag_dist.config import Config, to_yaml
from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import RunError
from dytag_dist.experiments.tuning.folder import Trial
from dytag_dist.experiments.tuning.study import Study
from dytag_dist.runs.checkpoints import MANIFEST
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.runs.stored import StoredRun
from dytag_dist.storage import Location

logger = logging.getLogger(__name__)


def prepare_winner(study: Study, winner: Trial) -> Config:
    """Returns the config of its full run, which continues the trial if the two validate alike."""
    folder, before = study.folder, study.trained_winner
    if before != winner.number:
        if before is not None and folder.best_run.names():  # the study was extended
            aside = folder.earlier_runs / str(before)
            _copy_run(RunFolder(folder.best_run), aside, with_metrics=True)
            folder.best_run.remove()
            logger.info("the run of the earlier winner is now at %s", aside)
        study.trained_winner = winner.number
    config, trial_run = study.plan.winner(winner.params), folder.trial_run(winner.number)
    folder.best_file.write_bytes(to_yaml(config).encode())
    if not StoredRun.read(RunFolder(folder.best_run)) and _continues(config, study.plan.dataset, trial_run):
        _copy_run(trial_run, folder.best_run, with_metrics=False)
    trial_run.location.remove()
    return config


def _continues(config: Config, dataset: Dataset, run: RunFolder) -> bool:
    try:
        if stored := StoredRun.read(run):
            stored.result_for(config, dataset)
    except RunError:
        return False
    return stored is not None


def _copy_run(run: RunFolder, target: Location, with_metrics: bool) -> None:
    """The run's marker goes first and checkpoints' last, so an interrupted copy is an unfinished run."""
    with run.location.access() as (fs, root):
        names = [path.removeprefix(root).lstrip("/") for path in fs.find(root)]
    last = (MANIFEST, run.metrics_file.name)
    for name in sorted(names, key=lambda name: (name != run.marker_file.name, name.endswith(last), name)):
        if (with_metrics or name != run.metrics_file.name) and not name.rpartition("/")[2].startswith("."):
            (target / name).write_bytes((run.location / name).read_bytes())
