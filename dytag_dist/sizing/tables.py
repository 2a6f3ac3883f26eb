"""Putting a graph's input tables where a placement says."""

import numpy as np

from dytag_dist.data.arrays import Features
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.sizing.placement import Placement
from dytag_dist.store.features import FeatureHome, FeatureTable, hot_rows
from dytag_dist.store.view import InputTables
from dytag_dist.tasks.problem import Problem


def place_tables(problem: Problem, placement: Placement, group: WorkerGroup) -> InputTables:
    def table(
        features: Features, home: FeatureHome, hot_bytes: int, *uses: np.ndarray | range
    ) -> FeatureTable:
        return FeatureTable(features, group, home, hot_rows(features, hot_bytes, *uses))

    graph = problem.graph
    return InputTables(
        table(graph.node_features, placement.node_features, placement.hot_node_bytes, graph.src, graph.dst),
        table(graph.event_features, placement.event_features, placement.hot_event_bytes, range(graph.events)),
    )
