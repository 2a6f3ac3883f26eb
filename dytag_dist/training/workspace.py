"""All that a worker reads while it trains or evaluates: the stream, its splits and its tables."""

import logging
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.arrays import Features, GraphArrays
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.loading import load_graph
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import RunError
from dytag_dist.graph.batches import Schedule, window_starts
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.index import TemporalIndex
from dytag_dist.graph.splits import Splits
from dytag_dist.graph.stream import Stream
from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.base import Model, ModelShape
from dytag_dist.sizing.hardware import Machine, hold_to_budget, keep_freed_memory, release_freed_memory
from dytag_dist.store.features import FeatureHome, FeatureTable, most_used_rows
from dytag_dist.store.memory import NodeMemory, StateHomes
from dytag_dist.tasks.registry import TASKS

logger = logging.getLogger(__name__)


class Workspace:
    """`config` is a resolved one. With `training`, memory is set aside for that too. A collective."""

    def __init__(self, config: Config, group: WorkerGroup, *, training: bool = False) -> None:
        keep_freed_memory()
        self.config, self.group, self.training = config, group, training
        self.cache, graph = self._open()
        self.graph = graph
        self.splits = Splits.of(graph, config.split, self.cache)
        scale = self._time_scale()
        self.stream = Stream.of(graph, scale, self.cache)
        self.train_stream = replace(self.stream, index=self.splits.train_index or self.stream.index)
        self.task = TASKS[config.task.name](config, graph, self.stream, self.splits)
        widths = (graph.node_features.vectors.shape[1], graph.event_features.vectors.shape[1])
        self.shape = ModelShape(*widths, scale, self.task.outputs, graph.nodes)
        self.model = self.new_model()  # holds whichever weights are being evaluated
        self.device_streams: dict[TemporalIndex, Stream] = {}  # copies, by the index of the host's
        self._place_tables()

    def new_model(self) -> Model:
        """With the run's initial weights, which are the same on every worker."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(keyed_integers(self.config.train.seed)))
            return self.task.new_model(self.shape).to(self.group.device)

    def new_memory(self, group: WorkerGroup) -> NodeMemory | None:
        if self.model.state is None:
            return None
        memory = NodeMemory(
            self.model.state, self.graph.nodes, self.stream, self.event_table, group, self._homes
        )
        if self.training and self.placement.node_state == "host":
            memory.rows.shard.zero_()  # takes its pages now, so that a lack of them shows at the start
        return memory

    def schedule(self, events: Tensor | range, batch_size: int) -> Schedule:
        if self.config.protocol == "published":  # memory and batch attention both follow the batches
            return Schedule(events, self.config.train.batch_size)
        return Schedule(events, batch_size, self.windows)

    @cached_property
    def windows(self) -> np.ndarray | None:
        state = self.model.state
        return (
            None
            if state is None
            else window_starts(self.graph.time, state.window or self.config.train.batch_size)
        )

    @cached_property
    def _homes(self) -> StateHomes:
        placement = self.placement
        return StateHomes(placement.node_state, placement.records, self.cache.scratch(), placement.snapshot)

    def _open(self) -> tuple[MachineCache, GraphArrays]:
        cache = MachineCache(self.config.cache)
        return cache, load_graph(self.config.data, cache)

    def _time_scale(self) -> TimeScale:
        scale = TimeScale.of(self.graph.time[: self.splits.periods["train"].stop])
        unit, span = self.config.train.time_scale or (scale.unit, scale.span)
        return replace(scale, unit=unit, span=span)

    def _place_tables(self) -> None:
        # Here, because sizing runs a workspace's model, and so imports this module.
        from dytag_dist.sizing.estimate import estimate
        from dytag_dist.sizing.requirements import Requirements

        config, group, graph = self.config, self.group, self.graph
        needs, machine = Requirements.of(self, training=self.training), Machine.smallest(config, group)
        self.estimate = group.gather(estimate(needs, config, machine, group.size))[0]
        if self.estimate.surely_fails:
            raise RunError(f"this does not fit: {self.estimate.shortfall} (`dytag plan` shows every table)")
        if self.estimate.shortfall and group.rank == 0:
            logger.warning("by CUDA's assumed overheads this may not fit: %s", self.estimate.shortfall)
        hold_to_budget(group.device, config.memory.device)
        self.placement = homes = self.estimate.placement
        self.node_table = self._table(
            graph.node_features, homes.node_features, homes.hot_node_bytes, [graph.src, graph.dst]
        )
        self.event_table = self._table(
            graph.event_features, homes.event_features, homes.hot_event_bytes, [range(graph.events)]
        )
        if homes.index == "device":
            self._copy_index()
        release_freed_memory()  # what building the cache and sizing took

    def _copy_index(self) -> None:
        device = self.group.device
        self.device_streams[self.stream.index] = whole = self.stream.to(device)
        if index := self.splits.train_index:
            self.device_streams[index] = replace(whole, index=index.to(device))
        self.node_table.locate_on_device()
        self.event_table.locate_on_device()

    def _table(
        self, features: Features, home: FeatureHome, hot_bytes: int, uses: list[np.ndarray | range]
    ) -> FeatureTable:
        count = hot_bytes and hot_bytes // features.vectors[0].nbytes
        return FeatureTable(
            features, self.group, home, most_used_rows(features, uses, count) if count else None
        )
