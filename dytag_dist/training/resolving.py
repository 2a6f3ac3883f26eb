"""Filling in a config's defaults, and checking it against the run that it would continue."""

from collections.abc import Mapping
from typing import Any

from dytag_dist.config import Config, with_changes
from dytag_dist.config.base import dotted, matches
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.inputs import SCALER_SHARE, scaler_rows
from dytag_dist.data.loading import pin_data
from dytag_dist.errors import ConfigError, RunError
from dytag_dist.models.registry import model_class, model_settings
from dytag_dist.storage import Location
from dytag_dist.tasks.registry import TASKS
from dytag_dist.tasks.slices import SLICES
from dytag_dist.training.checkpoints import Checkpoints
from dytag_dist.training.encoder_run import INHERITED, finished_encoder, inherit
from dytag_dist.training.run_folder import RunFolder
from dytag_dist.training.warm_start import with_origin

# These say where a run executes, and leave its result alone. The data is checked by its fingerprint.
PLACE_KEYS = ("cluster.*", "memory.*", "cache.*", "run.*", "log.*", "tune.*", "compare.*", "data.path")
_RESUME_KEYS = (
    *PLACE_KEYS,
    "train.epochs",
    "train.max_steps",
    "train.patience",
    "train.precision",
    "train.compile",
    "train.*checkpoint*",
    "eval.enabled",
    "eval.test",
    "eval.batch_size",
)
_EVALUATE_KEYS = (*PLACE_KEYS, "eval.*")


def resolve(config: Config) -> Config:
    """The config with nothing left to choose. A run that exists keeps its version of the dataset."""
    if config.train.init_from:
        own = RunFolder(config.run.dir) if config.run.dir else None
        config = with_origin(config, own.config() if own and has_begun(own) else None)
    config = _with_encoder_settings(config)
    settings = model_settings(config.model)
    settings.check(config)
    if config.cluster.workers % config.train.groups:
        raise ConfigError(f"cluster.workers must be a multiple of train.groups ({config.train.groups})")
    name, task = config.model.name.rpartition(":")[2], TASKS[config.task.name]
    name += "" if config.task.name == Config().task.name else f"-{config.task.name}"
    run = RunFolder(config.run.dir or f"runs/{Location(config.data.path).name}-{name}")
    data = config.data
    if data.version is None and has_begun(run):
        data = data.model_copy(update={"version": run.config().data.version})
    withheld, shuffle, model = (
        config.split.withheld_nodes,
        config.train.shuffle,
        model_class(config.model.name),
    )
    config = with_changes(
        config,
        {
            "data": pin_data(data).model_dump(),
            "model": settings.model_dump(),
            "split.withheld_nodes": 0.1 * (config.protocol == "published") if withheld is None else withheld,
            "train.lr": config.train.lr or task.learning_rate or model.learning_rate,
            "train.shuffle": model.shuffles if shuffle is None else shuffle,
            "eval.metric": _metric(config),
            "run.dir": run.location.url,
        },
    )
    task.check(config)
    _check_feature_scaling(config)
    return config


def has_begun(run: RunFolder) -> bool:
    """Until it has a checkpoint, a run has nothing to lose, and any config may take its folder."""
    return run.exists() and (run.metrics_file.exists() or Checkpoints(run.checkpoints).newest() is not None)


def require_resumable(config: Config, run: RunFolder) -> None:
    if changed := differences(run.config(), config, _RESUME_KEYS):
        raise RunError(
            f"{run.location} holds a run with other settings ({', '.join(changed)}); choose another run.dir"
        )
    if checkpoint := Checkpoints(run.checkpoints).newest():  # a finished run never reaches a worker's check
        data = Dataset.open(config.data.path, config.data.version).manifest
        name = f"version {data.version} of {config.data.path}"
        checkpoint.require_data(name, data.fingerprint, data.events, data.nodes)


def for_evaluation(run: RunFolder, changes: Mapping[str, Any]) -> Config:
    """A run's config on one local worker, with changes to where and how it is evaluated."""
    stored = run.config()
    here = stored.model_copy(
        update={name: getattr(Config(), name) for name in ("cluster", "memory", "cache")}
    )
    config = with_changes(here, {**changes, "run.dir": run.location.url})
    if changed := differences(stored, config, _EVALUATE_KEYS):
        raise ConfigError(f"training has fixed these settings: {', '.join(changed)}")
    model_settings(config.model).check(config)
    config = with_changes(
        config, {"data": pin_data(config.data).model_dump(), "eval.metric": _metric(config)}
    )
    TASKS[config.task.name].check(config)
    return config


def differences(old: Config, new: Config, ignored: tuple[str, ...]) -> list[str]:
    before, after = (dict(dotted(config.model_dump())) for config in (old, new))
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    if "model.name" in keys:  # two models differ in most of their keys
        keys = ["model.name"]
    return [f"{key} was {before.get(key)}, now {after.get(key)}" for key in keys if not matches(key, ignored)]


def _with_encoder_settings(config: Config) -> Config:
    url = config.task.encoder_run
    if not url or not TASKS[config.task.name].has_frozen_encoder:
        return config
    if config.run.dir and has_begun(run := RunFolder(config.run.dir)):  # which no longer needs that run
        return inherit(config, run.config())
    encoder = finished_encoder(url)[0]
    fixed, config = inherit(Config(task=config.task), encoder), inherit(config, encoder)
    if changed := [text for text in differences(fixed, config, PLACE_KEYS) if text.startswith(INHERITED)]:
        raise ConfigError(f"task.encoder_run has fixed these settings: {', '.join(changed)}")
    return config


def _metric(config: Config) -> str:
    return full_metric("eval.metric", config.eval.metric, config.task.name)


def full_metric(key: str, metric: str | None, task: str) -> str:
    """As `slice.measure`. `key` is the setting that names it."""
    measures = TASKS[task].measures
    part, _, measure = (metric or measures[0]).rpartition(".")
    if measure not in measures or (part and part not in SLICES):
        raise ConfigError(
            f"{key}: {metric!r} is unknown; use one of {', '.join(measures)}, "
            f"alone or after a slice ({', '.join(SLICES)}) and a dot"
        )
    return f"{part or SLICES[0]}.{measure}"


def _check_feature_scaling(config: Config) -> None:
    """Event features are scaled by statistics of the first events, which must all be training events."""
    if config.split.train >= SCALER_SHARE:
        return
    data = Dataset.open(config.data.path, config.data.version)
    if data.manifest.event_feature_width:
        rows, events = scaler_rows(Dataset.open(data.location, 1), "events"), data.manifest.events
        if rows > 1 + int(config.split.train * (events - 1)):
            raise ConfigError(
                f"split.train={config.split.train:g} would leak later periods: numeric features are "
                f"scaled by statistics of the first {rows:,} of {events:,} events; raise it to cover those"
            )
