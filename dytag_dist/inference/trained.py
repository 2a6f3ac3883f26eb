"""A run's best weights, and the version of its dataset that serves as their history."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from dytag_dist.config import Config, with_changes
from dytag_dist.config.data import DataConfig
from dytag_dist.data.arrays import GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.loading import load_graph, open_data
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import ConfigError, RunError
from dytag_dist.graph.batches import window_starts
from dytag_dist.graph.stream import Stream
from dytag_dist.graph.timescale import TimeScale
from dytag_dist.inference.unseen import TableWithUnseen, UnseenInputs
from dytag_dist.runs.checkpoints import Checkpoint, best_step, open_checkpoint
from dytag_dist.runs.resolving import for_evaluation
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.sizing.hardware import hold_to_budget
from dytag_dist.store.features import FeatureTable
from dytag_dist.training.workspace import Workspace


@dataclass(frozen=True)
class Trained:
    """Small, so that it can travel to workers."""

    config: Config  # its data is the version that the run trained on
    history: DataConfig  # that version or a later one
    dataset: Dataset  # of `history`
    checkpoint: Checkpoint

    @classmethod
    def open(cls, run: RunFolder, changes: Mapping[str, Any]) -> Self:
        """The history is the dataset's newest version, unless `data.version` names another."""
        asked = with_changes(Config(), {"data.version": None, **changes}).data.version
        config = for_evaluation(run, {key: value for key, value in changes.items() if key != "data.version"})
        checkpoint = open_checkpoint(run, best_step(run))
        then = Dataset.open(config.data.path, config.data.version)
        checkpoint.require_data(then)
        if asked is not None and asked < then.manifest.version:
            raise ConfigError(
                f"data.version cannot be below {config.data.version}, which this run trained on"
            )
        history, dataset, _ = open_data(config.data.model_copy(update={"version": asked}))
        return cls(config, history, dataset, checkpoint)


class Frozen(Workspace):
    """The run's own splits, task and time scale, over the whole history. It needs no other worker."""

    def __init__(self, trained: Trained, group: WorkerGroup, unseen: UnseenInputs | None = None) -> None:
        self.trained, self._unseen = trained, unseen
        super().__init__(trained.config, group)
        then, now = (
            (shape.node_width, shape.event_width) for shape in (trained.checkpoint.shape, self.shape)
        )
        if then != now:
            raise RunError(
                f"version {trained.history.version} of {trained.history.path} gives nodes and events "
                f"inputs of widths {now}, and the run trained on {then}; "
                f"set data.version={trained.config.data.version}, or train again"
            )
        if not self.model.independent:
            raise RunError(
                f"{self.config.run.dir} holds a model whose scores depend on the other rows of a batch, so "
                "it has no answer for a row alone; train it without model.batch_attention"
            )
        self.model.load_state_dict(trained.checkpoint.weights())
        self.model.eval()
        self.graph = replace(self._whole, classes=self.graph.classes)
        self.stream = Stream.of(self.graph, self.stream.scale, self.cache)
        self.task = type(self.task)(self.config, self.graph, self.stream, self.splits)
        if state := self.model.state:
            self.windows = window_starts(self.graph.time, state.window or self.config.train.batch_size)

    def _open(self) -> tuple[MachineCache, GraphArrays]:
        """An append only adds, so the run's version is the history's beginning, and needs no copy."""
        cache, data = MachineCache(self.config.cache), self.config.data
        self._whole = whole = load_graph(self.trained.history, cache)
        then = Dataset.open(data.path, data.version).manifest
        return cache, GraphArrays(
            fingerprint=then.fingerprint,
            classes=then.classes,
            node_features=replace(whole.node_features, rows=whole.node_features.rows[: then.nodes]),
            event_features=replace(whole.event_features, rows=whole.event_features.rows[: then.events]),
            **{name: getattr(whole, name)[: then.events] for name in ("src", "dst", "time", "label")},
        )

    def _time_scale(self) -> TimeScale:
        return self.trained.checkpoint.shape.time

    def _place_tables(self) -> None:
        """Mapped, since copying a table to a device would cost a small job more than it saves."""
        hold_to_budget(self.group.device, self.config.memory.device)
        nodes, group, unseen = self._whole.node_features, self.group, self._unseen
        self.node_table = TableWithUnseen(nodes, group, unseen) if unseen else FeatureTable(nodes, group)
        self.event_table = FeatureTable(self._whole.event_features, group)
