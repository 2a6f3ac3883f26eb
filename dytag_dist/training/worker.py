"""What each worker runs, from its config to its figures."""

from contextlib import closing
from typing import Any

from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.dataset import Dataset
from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import RunError
from dytag_dist.graph.epochs import EpochSchedule
from dytag_dist.graph.splits import require_fair_periods
from dytag_dist.models.node_classifier import NodeClassifier
from dytag_dist.runs.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from dytag_dist.runs.encoder_run import EncoderControl, finished_encoder, own_encoder
from dytag_dist.runs.guarantees import waivers
from dytag_dist.runs.guarded import Guard, GuardedLocation
from dytag_dist.runs.lease import Lease
from dytag_dist.runs.progress import Progress
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.runs.stored import StoredRun
from dytag_dist.sizing.peak import PeakMemory
from dytag_dist.tasks.base import Metrics
from dytag_dist.tasks.registry import TASKS
from dytag_dist.training.evaluator import Evaluator
from dytag_dist.training.trainer import Trainer
from dytag_dist.training.workspace import Workspace


def train_job(
    config: Config, control: Control, lease: Lease | None = None, measure: bool = True
) -> dict[str, Any]:
    """Trains, or resumes, the run of a resolved config, and returns what `metrics.json` holds."""
    group = WorkerGroup.join(config.cluster.device, config.cluster.timeout)
    if lease:
        lease.require()
    run = RunFolder(GuardedLocation(str(config.run.dir), Guard(lease, config.run.max_outage)))
    checkpoints = Checkpoints(run.checkpoints)
    resumed = checkpoints.newest_whole(group)
    if not resumed and run.metrics_file.exists():
        raise RunError(
            f"{run.location} has finished, but has no whole checkpoint to go on from; "
            f"restore {run.checkpoints}, or choose another run.dir"
        )
    encoder = None if resumed else _encoder_checkpoint(config, control, lease)
    workspace, coordinator = Workspace(config, group, training=True), Coordinator(control, group)
    peak = PeakMemory(group.device)
    if resumed:
        require_same_data(resumed, workspace)
    elif config.eval.enabled:
        require_fair_periods(workspace.graph.time, config.split, _dataset(config).manifest.time.show)
    start = _encoder_weights(encoder, workspace) if encoder else None
    trainer = Trainer(workspace, run, coordinator, resumed, start)
    with closing(trainer.strategy):
        if group.rank == 0:
            run.begin(config, workspace.graph.fingerprint)
            checkpoints.prune(config.train.keep_checkpoints, resumed.step if resumed else -1)
        group.gather(None)
        best_step, progress, epoch_steps = trainer.fit(), trainer.progress, trainer.epochs.steps
    del trainer  # and its memory, before evaluation makes its own
    measure = measure and config.eval.enabled  # a trial needs only the validations on its way
    figures = final_figures(workspace, coordinator, open_checkpoint(run, best_step)) if measure else {}
    metrics = {
        **_conditions(workspace, progress),
        "workers": group.size,
        "strategy": config.cluster.strategy,
        "device": group.device.type,
        "resumed_from_step": resumed and resumed.step,
        "steps": progress.step,
        "epoch_steps": epoch_steps,
        "best_step": best_step,
        "train_seconds": progress.seconds,
        "train_events": progress.events,
        "train_events_per_second": progress.events / progress.seconds if progress.seconds else 0.0,
        "peak_memory_bytes": max(group.gather(peak.read())),
        **figures,
    }
    if group.rank == 0:
        run.metrics_file.write_json(metrics)
    return metrics


def evaluate_job(config: Config, step: int, control: Control) -> dict[str, Any]:
    group = WorkerGroup.join(config.cluster.device, config.cluster.timeout)
    workspace, checkpoint = Workspace(config, group), open_checkpoint(RunFolder(str(config.run.dir)), step)
    require_same_data(checkpoint, workspace)
    figures = final_figures(workspace, Coordinator(control, group), checkpoint)
    return {**_conditions(workspace, checkpoint.progress), "best_step": step, **figures}


def final_figures(
    workspace: Workspace, coordinator: Coordinator, checkpoint: Checkpoint
) -> dict[str, Metrics]:
    """From the stored checkpoint alone, so that evaluating it again gives the same figures."""
    config, evaluator = workspace.config, Evaluator(workspace, coordinator)
    workspace.model.load_state_dict(checkpoint.weights())
    carried = config.protocol == "published" and config.train.groups == 1
    if carried and checkpoint.progress.epoch_step == EpochSchedule(workspace).steps:
        if memory := workspace.new_memory(workspace.group):
            checkpoint.restore(memory)
    else:
        memory = evaluator.replay()
    periods = ("validation", "test") if config.eval.test else ("validation",)
    return {period: evaluator.measure(period, memory) for period in periods}


def require_same_data(checkpoint: Checkpoint, workspace: Workspace) -> None:
    data = workspace.config.data
    name = f"version {data.version} of {data.path}"
    checkpoint.require_data(_dataset(workspace.config))
    then, now = vars(checkpoint.shape), vars(workspace.shape)
    if changed := [f"{key} was {then[key]}, now {now[key]}" for key in now if then[key] != now[key]]:
        raise RunError(f"{name} no longer gives the inputs that this run trained on ({'; '.join(changed)})")


def _encoder_checkpoint(config: Config, control: Control, lease: Lease | None) -> Checkpoint | None:
    """The best weights of the run that the task builds on, which is trained now if none is named."""
    if not TASKS[config.task.name].has_frozen_encoder:
        return None
    if url := config.task.encoder_run:
        return open_checkpoint(RunFolder(url), finished_encoder(url)[1])
    encoder = own_encoder(config)
    run = RunFolder(str(encoder.run.dir))
    if stored := StoredRun.read(run):
        stored.result_for(encoder, _dataset(encoder))
    # A finished one takes no further step.
    metrics = train_job(encoder, EncoderControl(control), lease, measure=False)
    return open_checkpoint(run, metrics["best_step"])


def _encoder_weights(checkpoint: Checkpoint, workspace: Workspace) -> dict[str, Tensor]:
    checkpoint.require_data(_dataset(workspace.config))
    return NodeClassifier.frozen_weights(checkpoint.weights())


def _dataset(config: Config) -> Dataset:
    return Dataset.open(config.data.path, config.data.version)


def _conditions(workspace: Workspace, progress: Progress) -> dict[str, Any]:
    """What a reader of the figures must know about how they were made."""
    config = workspace.config
    waived = waivers(config, workspace.model, progress.precision)
    return {
        "model": config.model.name,
        "task": config.task.name,
        "protocol": config.protocol,
        **workspace.task.conditions(),
        "precision": progress.precision,
        "waived_guarantees": list(waived),
        "waived_by": waived,
    }
