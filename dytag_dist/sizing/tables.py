"""Putting a graph's input tables where a placement says."""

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
    return InputTables(
        table(graph.node_features, placement.node_features, placement.hot_node_bytes, graph.src, graph.dst),
        table(graph.event_features, placement.event_features, placement.hot_event_bytes, range(graph.events)),
    )
