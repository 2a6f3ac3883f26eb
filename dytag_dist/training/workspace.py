"""All that a worker reads while it trains or evaluates: the stream, its splits and its tables."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dytag_dist.config import Config
from dytag_dist.data.arrays import Features
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.loading import load_graph
from dytag_dist.graph.batches import Schedule, window_starts
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.splits import Splits
from dytag_dist.graph.stream import Stream
from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.base import Model, ModelShape
from dytag_dist.models.registry import build_model
from dytag_dist.store.features import FeatureHome, FeatureTable
from dytag_dist.store.memory import NodeMemory, StateHomes
from dytag_dist.store.placement import TableSizes, place
from dytag_dist.store.world import World
from dytag_dist.tasks.registry import TASKS
from dytag_dist.training.hardware import keep_freed_memory, room_for_tables


class Workspace:
    """`config` is a resolved one."""

    def __init__(self, config: Config, world: World) -> None:
        keep_freed_memory()
        self.config, self.world = config, world
        self.cache = MachineCache(config.cache)
        self.graph = graph = load_graph(config.data, self.cache)
        self.splits = Splits.of(graph, config.split, self.cache)
        scale = TimeScale.of(graph.time[: self.splits.periods["train"].stop])
        self.stream = Stream.of(graph, scale, self.cache)
        self.train_stream = replace(self.stream, index=self.splits.train_index or self.stream.index)
        self.task = TASKS[config.task.name](config, graph, self.stream, self.splits)
        widths = (graph.node_features.vectors.shape[1], graph.event_features.vectors.shape[1])
        self.shape = ModelShape(*widths, scale, self.task.outputs)
        self.model = self.new_model()  # holds whichever weights are being evaluated
        room, workers = room_for_tables(config.memory, world), world.size
        self.placement = place(self._table_sizes(), room, workers, workers // config.train.groups)
        self.node_table = self._table(
            graph.node_features, self.placement.node_features, [graph.src, graph.dst]
        )
        self.event_table = self._table(graph.event_features, self.placement.event_features, [slice(None)])

    def new_model(self) -> Model:
        """With the run's initial weights, which are the same on every worker."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(keyed_integers(self.config.train.seed)))
            return build_model(self.config.model, self.shape).to(self.world.device)

    def new_memory(self, world: World) -> NodeMemory | None:
        if self.model.state is None:
            return None
        return NodeMemory(
            self.model.state, self.graph.nodes, self.stream, self.event_table, world, self._homes
        )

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
        return StateHomes(self.placement.node_state, self.placement.records, self.cache.scratch())

    def _table_sizes(self) -> TableSizes:
        graph, state = self.graph, self.model.state
        return TableSizes(
            graph.node_features.vectors.nbytes,
            graph.event_features.vectors.nbytes,
            node_state=4 * graph.nodes * state.row_width(self.shape.event_width) if state else 0,
            records=4 * graph.events * state.record if state else 0,
        )

    def _table(self, features: Features, home: FeatureHome, uses: list[np.ndarray | slice]) -> FeatureTable:
        count = self.placement.hot_bytes // features.vectors[0].nbytes if features.vectors.size else 0
        if home != "mapped" or not count:
            return FeatureTable(features, self.world, home)
        reads = np.sum([np.bincount(features.rows[ids], minlength=len(features.vectors)) for ids in uses], 0)
        hot = np.sort(np.argsort(-reads, kind="stable")[:count])
        return FeatureTable(features, self.world, home, torch.from_numpy(hot))
