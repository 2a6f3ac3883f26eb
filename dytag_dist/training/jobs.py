"""What each worker runs, from its config to its figures."""

from contextlib import closing
from typing import Any

from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import RunError
from dytag_dist.graph.splits import require_fair_periods
from dytag_dist.models.node_classifier import NodeClassifier
from dytag_dist.store.world import World
from dytag_dist.tasks.base import Metrics
from dytag_dist.tasks.registry import TASKS
from dytag_dist.training.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from dytag_dist.training.claim import Claim
from dytag_dist.training.control import Control
from dytag_dist.training.course import Course
from dytag_dist.training.encoder_run import EncoderControl, finished_encoder, own_encoder
from dytag_dist.training.evaluation import Evaluator
from dytag_dist.training.guarantees import waivers
from dytag_dist.training.guarded import Guard, GuardedLocation
from dytag_dist.training.loop import Trainer
from dytag_dist.training.pacing import Pacer
from dytag_dist.training.peak import PeakMemory
from dytag_dist.training.progress import Progress
from dytag_dist.training.run_folder import RunFolder
from dytag_dist.training.stored import StoredRun
from dytag_dist.training.workspace import Workspace


def train_job(
    config: Config, control: Control, claim: Claim | None = None, measure: bool = True
) -> dict[str, Any]:
    """Trains, or resumes, the run of a resolved config, and returns what `metrics.json` holds."""
    world = World.join(config.cluster.device, config.cluster.timeout)
    if claim:
        claim.require()
    run = RunFolder(GuardedLocation(str(config.run.dir), Guard(claim, config.run.max_outage)))
    checkpoints = Checkpoints(run.checkpoints)
    resumed = checkpoints.newest_whole(world)
    if not resumed and run.metrics_file.exists():
        raise RunError(
            f"{run.location} has finished, but has no whole checkpoint to go on from; "
            f"restore {run.checkpoints}, or choose another run.dir"
        )
    encoder = None if resumed else _encoder_checkpoint(config, control, claim)
    workspace, pacer = Workspace(config, world, training=True), Pacer(control, world)
    peak = PeakMemory(world.device)
    if resumed:
        require_same_data(resumed, workspace)
    elif config.eval.enabled:
        require_fair_periods(workspace.graph.time, config.split, _dataset(config).manifest.time.show)
    start = _encoder_weights(encoder, workspace) if encoder else None
    trainer = Trainer(workspace, run, pacer, resumed, start)
    with closing(trainer.strategy):
        if world.rank == 0:
            run.begin(config, workspace.graph.fingerprint)
            checkpoints.prune(config.train.keep_checkpoints, resumed.step if resumed else -1)
        world.gather(None)
        best_step, progress, epoch_steps = trainer.fit(), trainer.progress, trainer.course.steps
    del trainer  # and its memory, before evaluation makes its own
    measure = measure and config.eval.enabled  # a trial needs only the validations on its way
    figures = final_figures(workspace, pacer, open_checkpoint(run, best_step)) if measure else {}
    metrics = {
        **_conditions(workspace, progress),
        "workers": world.size,
        "strategy": config.cluster.strategy,
        "device": world.device.type,
        "resumed_from_step": resumed and resumed.step,
        "steps": progress.step,
        "epoch_steps": epoch_steps,
        "best_step": best_step,
        "train_seconds": progress.seconds,
        "train_events": progress.events,
        "train_events_per_second": progress.events / progress.seconds if progress.seconds else 0.0,
        "peak_memory_bytes": max(world.gather(peak.read())),
        **figures,
    }
    if world.rank == 0:
        run.metrics_file.write_json(metrics)
    return metrics


def evaluate_job(config: Config, step: int, control: Control) -> dict[str, Any]:
    world = World.join(config.cluster.device, config.cluster.timeout)
    workspace, checkpoint = Workspace(config, world), open_checkpoint(RunFolder(str(config.run.dir)), step)
    require_same_data(checkpoint, workspace)
    figures = final_figures(workspace, Pacer(control, world), checkpoint)
    return {**_conditions(workspace, checkpoint.progress), "best_step": step, **figures}


def final_figures(workspace: Workspace, pacer: Pacer, checkpoint: Checkpoint) -> dict[str, Metrics]:
    """From the stored checkpoint alone, so that evaluating it again gives the same figures."""
    config, evaluator = workspace.config, Evaluator(workspace, pacer)
    workspace.model.load_state_dict(checkpoint.weights())
    carried = config.protocol == "published" and config.train.groups == 1
    if carried and checkpoint.progress.epoch_step == Course(workspace).steps:
        if memory := workspace.new_memory(workspace.world):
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


def _encoder_checkpoint(config: Config, control: Control, claim: Claim | None) -> Checkpoint | None:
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
    metrics = train_job(encoder, EncoderControl(control), claim, measure=False)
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
