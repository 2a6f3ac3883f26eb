"""Putting a graph's input tables where a placement says."""

from dataclasses import replace

import numpy as np

from dytag_dist.data.arrays import Features
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.sizing.placement import Placement
from dytag_dist.store.features import FeatureHome, FeatureTable, most_used_rows
from dytag_dist.store.view import InputTables
from dytag_dist.tasks.problem import Problem


def place_tables(problem: Problem, placement: Placement, group: WorkerGroup) -> InputTables:
    def table(
        features: Features, home: FeatureHome, hot_bytes: int, *uses: np.ndarray | range
    ) -> FeatureTable:
        count = hot_bytes and hot_bytes // features.vectors[0].nbytes
        return FeatureTable(features, group, home, most_used_rows(features, uses, count) if count else None)

    graph = problem.graph
    tables = InputTables(
        table(graph.node_features, placement.node_features, placement.hot_node_bytes, graph.src, graph.dst),
        table(graph.event_features, placement.event_features, placement.hot_event_bytes, range(graph.events)),
    )
    if placement.index == "device":
        tables.device_streams[problem.stream.index] = whole = problem.stream.to(group.device)
        if index := problem.splits.train_index:
            tables.device_streams[index] = replace(whole, index=index.to(group.device))
        tables.nodes.locate_on_device()
        tables.events.locate_on_device()
    return tables
