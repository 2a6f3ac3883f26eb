"""How any caller runs a model: plan, fetch, forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dytag_dist.graph.queries import Queries
from dytag_dist.graph.stream import Stream
from dytag_dist.models.base import Model, Output
from dytag_dist.store.memory import NodeMemory
from dytag_dist.store.transfers import to_device
from dytag_dist.store.view import GraphView, InputTables

EVALUATION_EPOCH = -1  # fixed, so that every evaluation draws the same neighbours and negatives

Forward = Callable[[Queries, Any], Output]


@dataclass(frozen=True)
class ModelInputs:
    queries: Queries
    plan: Any
    view: GraphView

    def score(self, forward: Forward, memory: NodeMemory | None) -> Output:
        """Fetches what other workers or node memory hold, and writes nothing. A collective."""
        self.view.complete(memory)
        return forward(self.queries, self.plan)


def prepare_inputs(
    model: Model, queries: Queries, stream: Stream, tables: InputTables, seed: int, epoch: int
) -> ModelInputs:
    """All that needs neither weights nor another worker, and so can run ahead in any thread."""
    sampled = tables.device_streams.get(stream.index, stream)
    view = GraphView(sampled, tables.nodes, tables.events, (seed, epoch))
    if sampled is stream:
        plan = model.plan(view, queries)
    else:
        queries = to_device(queries, view.device)
        with view.device:  # so that a plan need not say where its new tensors go
            plan = model.plan(view, queries)
    view.prefetch()
    planned = (queries, plan) if view.device.type == "cpu" else to_device((queries, plan), view.device)
    return ModelInputs(planned[0], planned[1], view)
