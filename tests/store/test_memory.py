"""The store against a reference that takes one event at a time and keeps plain dictionaries."""

import itertools
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.graph.queries import Queries
from dytag_dist.models.inputs import ModelInputs, find_routes, prefetch, prepare_inputs
from dytag_dist.models.layers.basic import with_zero_row
from dytag_dist.store.features import Rows
from dytag_dist.store.memory import NodeRows
from dytag_dist.store.view import GraphView, NodeState
from tests.support.runs import MEMORY_MODELS, open_workspace, tiny_config
from tests.support.scoring import evaluator
from tests.support.streams import write_stream


class Reference:
    """Stands in for `NodeMemory`, and finds its windows by itself."""

    def __init__(self, workspace):
        self.workspace, self.layout, self.stream = workspace, workspace.model.state, workspace.stream
        self.rows, self.records, self.inbox, self.open_records = {}, {}, defaultdict(list), {}

    def read(self, nodes):
        """Each node's memory, message and event features; zeros and event -1 if it has none."""
        width = self.layout.memory + self.layout.message + self.workspace.shape.event_width
        rows = [self.rows.get(node, (torch.zeros(width), -1)) for node in nodes.tolist()]
        return torch.stack([torch.cat(row[:-1]) for row in rows]), torch.tensor([row[-1] for row in rows])

    def read_records(self, events):
        blank = torch.zeros(self.layout.record)
        return torch.stack([self.records.get(event, blank) for event in events.flatten().tolist()])

    def contents(self):
        graph = self.workspace.graph
        return [*self.read(torch.arange(graph.nodes)), self.read_records(torch.arange(graph.events))]

    def view(self):
        view = GraphView(self.stream, self.workspace.tables, (0, -1))
        view.node_state = self.node_state
        view.records = lambda events: Rows(
            torch.arange(events.numel()).view_as(events), self.read_records(events)
        )
        return view

    def node_state(self, queries, neighbors):
        asked = torch.cat([queries.nodes[:, None], neighbors], dim=1)
        nodes, slots = torch.where(asked >= 0, asked, asked[:, :1]).unique(return_inverse=True)
        rows, last = self.read(nodes)
        stored = Rows(torch.where(last >= 0, torch.arange(len(nodes)), -1), rows)
        gaps = self.stream.scale.gaps(queries.times[:, None], self.stream.time[last[slots]])
        ages = gaps * (last[slots] >= 0)
        rows = NodeRows(stored, (self.layout.memory, self.layout.message))
        return NodeState(nodes, slots[:, 0], slots[:, 1:], rows, ages[:, 0], ages[:, 1:])

    @torch.no_grad()
    def run(self):
        workspace, stream, scores, in_window = self.workspace, self.workspace.stream, [], 0
        for event in range(workspace.graph.events):
            if in_window >= self.layout.window and stream.time[event] > stream.time[event - 1]:
                self.close()
                in_window = 0
            src, dst, time = (column[event : event + 1] for column in (stream.src, stream.dst, stream.time))
            queries = Queries.of(src, dst[:, None], time)
            output = prepare_inputs(workspace.model, queries, self.view()).score(workspace.model)
            features = workspace.tables.events.vectors[workspace.tables.events.rows[event]].float()
            for end, node in enumerate((src.item(), dst.item())):
                self.inbox[node].append(
                    (output.writes.memory[end], output.writes.message[end], features, event)
                )
            if output.writes.record is not None:
                self.open_records[event] = output.writes.record[0]
            scores.append(output.logits.item())
            in_window += 1
        self.close()
        return np.array(scores, np.float32)

    def close(self):
        for node, writes in self.inbox.items():
            kept = writes if self.layout.aggregation == "mean" else writes[-1:]
            message, features = (torch.stack([write[part] for write in kept]).mean(0) for part in (1, 2))
            self.rows[node] = (writes[-1][0], message, features, writes[-1][3])
        self.records |= self.open_records
        self.inbox.clear()


def contents(memory, workspace):
    """As a model reads them."""
    view = GraphView(workspace.stream, workspace.tables, (0, -1), memory, memory.window)
    nodes, events = torch.arange(workspace.graph.nodes), torch.arange(workspace.graph.events)
    queries = Queries.of(nodes, nodes[:, None], workspace.stream.time[-1].expand(len(nodes)))
    rows = view.node_state(queries, nodes[:, None][:, :0]).rows
    records = view.records(events) if memory.layout.record else Rows(events, torch.empty(len(events), 0))
    prefetch(view.requests)
    ModelInputs(queries, None, find_routes(view.requests, workspace.group)).complete()
    whole = torch.cat([rows.memory, rows.message, rows.event.values[rows.event.index]], dim=1)
    last = memory.intake.last_events(nodes, memory.window)
    return [part.numpy() for part in (with_zero_row(whole)[rows.slots], last, records.values[records.index])]


def through_the_store(config):
    workspace = open_workspace(config)
    stream, memory = workspace.stream, workspace.new_memory()
    loader = workspace.loader(lambda events: stream.dst[events, None])
    scores = torch.zeros(workspace.graph.events)
    for inputs, output in evaluator(workspace).outputs(loader, range(len(scores)), memory, "test"):
        scores[inputs.events] = output.logits[: len(inputs.events), 0, 0]
    memory.open_window(len(scores))
    return [workspace.group.sum(scores).numpy(), *contents(memory, workspace)]


def assert_matches_reference(gloo, workers, folder, events, model, changes):
    # Seven more timestamps, so that no split is empty.
    src, dst, steps = np.array([*events, *((node % 3, 3, 1) for node in range(7))]).T
    dataset = write_stream(folder / "data", src, dst, steps.cumsum(), node_width=2, event_width=2)
    quantiles = {"train": 1 - 5 / len(src), "validation": 1 - 2 / len(src)}
    config = tiny_config(dataset, folder, model, {"split": quantiles, **changes})
    workspace = open_workspace(config)
    reference = Reference(workspace)
    expected = [reference.run(), *reference.contents()]
    for found, wanted in zip(gloo.run(workers, through_the_store, config)[0], expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=1e-4)


nodes = st.integers(0, 4)


@given(
    events=st.lists(st.tuples(nodes, nodes, st.sampled_from([0, 0, 1, 5])), min_size=4, max_size=30),
    model=st.sampled_from(MEMORY_MODELS),
    aggregation=st.sampled_from(["last", "mean"]),
    window=st.integers(1, 8),
    batch_size=st.integers(1, 8),
    workers=st.integers(1, 4),
)
def test_random_streams(gloo, tmp_path_factory, events, model, aggregation, window, batch_size, workers):
    changes = {"model": {"aggregation": aggregation, "window": window}, "eval.batch_size": batch_size}
    assert_matches_reference(gloo, workers, tmp_path_factory.mktemp("random"), events, model, changes)


# (source, destination, time since the last event), then the batch size
CASES = {
    "both directions and a self-loop in one batch": (
        [(0, 1, 1), (1, 0, 0), (0, 0, 0), (1, 0, 1), (0, 1, 1)] * 2,
        16,
    ),
    "repeated events": ([(0, 1, 0)] * 4 + [(0, 1, 1), (0, 1, 0)] * 3, 4),
    "a timestamp over many batches, and idle workers": (
        [(1, 2, 1), *((n % 4, n % 3, 0) for n in range(20))],
        2,
    ),
}


@pytest.mark.parametrize(("case", "model"), list(itertools.product(CASES, MEMORY_MODELS)))
def test_awkward_streams(case, model, gloo, tmp_path):
    events, batch_size = CASES[case]
    assert_matches_reference(
        gloo, 3, tmp_path, events, model, {"model.window": 4, "eval.batch_size": batch_size}
    )


def exchanges_in_a_step(config):
    workspace = open_workspace(config)
    memory, stream = workspace.new_memory(), workspace.stream
    loader = workspace.loader(lambda events: stream.dst[events, None])
    first, second = loader.over(list(workspace.schedule(range(100), 100))[:2], memory)
    first.run(workspace.model, memory)
    with patch.object(WorkerGroup, "exchange", autospec=True, side_effect=WorkerGroup.exchange) as exchange:
        second.run(workspace.model, memory)
    return exchange.call_count


@pytest.mark.parametrize(("model", "exchanges"), [("tgn", 2), ("mpfa", 4)])
def test_a_planned_step_exchanges_only_rows(model, exchanges, gloo, small_dataset, tmp_path):
    assert gloo.run(2, exchanges_in_a_step, tiny_config(small_dataset, tmp_path, model)) == [exchanges] * 2


@pytest.mark.parametrize(("model", "aggregation"), [("mpfa", "last"), ("jodie", "mean")])
def test_a_hub_with_thousands_of_events_in_one_window(model, aggregation, gloo, tmp_path):
    events = [(0, n, 1) for n in range(1, 6)] + [(0, 1 + n % 50, int(n == 0)) for n in range(2000)]
    changes = {"model": {"window": 5, "aggregation": aggregation}, "eval.batch_size": 300}
    assert_matches_reference(gloo, 2, tmp_path, events, model, changes)


@torch.no_grad()
def scores_and_updates(config, frozen_from):
    """Memory is frozen at that batch, in mid-window too. Also counts the rows that the model updates."""
    workspace, updated = open_workspace(config), []
    model, memory, update = workspace.model.eval(), workspace.new_memory(), workspace.model.update
    model.update = lambda rows: updated.append(len(rows.memory)) or update(rows)
    scores = torch.zeros(workspace.graph.events)
    loader = workspace.loader(lambda events: workspace.stream.dst[events, None])
    batches = list(workspace.schedule(range(len(scores)), 7))
    for part, is_frozen in ((batches[:frozen_from], False), (batches[frozen_from:], True)):
        memory.freeze(model.message_update if is_frozen and part else None)
        for inputs in loader.over(part, memory):
            scores[inputs.events] = inputs.run(model, memory).logits[: len(inputs.events), 0, 0]
    return workspace.group.sum(scores).numpy(), sum(updated)


@pytest.mark.parametrize("model", ["tgn", "mpfa", "jodie", "dyrep"])
@pytest.mark.parametrize(("aggregation", "workers"), [("last", 1), ("mean", 1), ("last", 3)])
def test_frozen_memory_gives_the_same_scores_from_fewer_updates(
    model, aggregation, workers, gloo, small_dataset, tmp_path
):
    config = tiny_config(small_dataset, tmp_path, model, {"model.aggregation": aggregation})
    expected, every_read = scores_and_updates(config, 1000)
    for frozen_from in (15, 0):
        scores, updates = zip(*gloo.run(workers, scores_and_updates, config, frozen_from), strict=True)
        np.testing.assert_allclose(scores[0], expected, atol=1e-5)
    assert sum(updates) < every_read
