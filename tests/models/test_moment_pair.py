"""moment_pair's counting against a scan of the events, and what it can learn that MoMent cannot."""

from math import log1p

import numpy as np
import pytest
import torch

from dytag_dist.config import Config
from dytag_dist.graph.queries import Queries
from dytag_dist.models.pair.evidence import Counting
from dytag_dist.sizing.hardware import autocast
from dytag_dist.store.view import GraphView
from tests.support.runs import open_workspace, tiny_config, train
from tests.support.scoring import inputs_for, loss_of, true_pair_scores
from tests.support.streams import random_events, write_stream

PARTNERS, NONE = 3, -1
SWITCHES = ["modalities", "history", "shared", "walks", "likeness", "partner_attention"]


every_evidence = pytest.mark.parametrize("evidence", ["spread", "pairwise"])


def config_of(dataset, run, changes=None, evidence="pairwise"):
    return tiny_config(dataset, run, "moment_pair", {"model.evidence": evidence, **(changes or {})})


class Scan:
    """The evidence for one pair, from lists of the earlier events, newest first."""

    def __init__(self, graph, unit, time):
        self.graph, self.unit, self.time = graph, unit, time
        self.cut = int((graph.time < time).sum())

    def events(self, node, other=None):
        ends = [{self.graph.src[event], self.graph.dst[event]} for event in range(self.cut)]
        wanted = (lambda pair: node in pair) if other is None else {node, other}.__eq__
        return [event for event, pair in enumerate(ends) if wanted(pair)][::-1]

    def partners(self, node):
        found = {}
        for place, event in enumerate(self.events(node)[: 4 * PARTNERS]):
            found.setdefault(self.graph.src[event] + self.graph.dst[event] - node, []).append((place, event))
        return found

    def marks(self, events, ranks):
        return [events[rank - 1] if rank <= len(events) else None for rank in ranks] + (events[-1:] or [None])

    def gap(self, event):
        return NONE if event is None else log1p((self.time - self.graph.time[event]) / self.unit)

    def lag(self, event):
        return NONE if event is None else log1p(self.cut - event)

    def sign(self, event, node):
        return 0 if event is None else 2 if self.graph.src[event] == node else -2

    def apart(self, event, other):
        return NONE if event is None or other is None else log1p(abs(event - other))

    def walks(self, node, other, partner):
        """Each of the other end's partners that has met this one: (their first meeting, it, its event)."""
        return [
            (met[-1], far, meetings[0][1])
            for far, meetings in list(self.partners(other).items())[:PARTNERS]
            if partner != other and far != node and (met := self.events(partner, far))
        ]

    def walk_sums(self, node, other, partner, event, side):
        sums = np.zeros(4)
        for met, far, far_event in self.walks(node, other, partner):
            rarity = (len(self.events(partner)) * len(self.events(far))) ** -0.5
            near = [300 / (10 + abs(met - each)) for each in (event, far_event)]
            sums += [1, 100 * rarity, *(near[::-1] if side else near)]
        return sums

    def of_node(self, node):
        events = self.events(node)
        marks, sent = (
            self.marks(events, (1, 2, 3, 5, 10, 20, 50, 150)),
            self.graph.src[events[: 4 * PARTNERS]] == node,
        )
        directions = [3 * sent.mean(), 2 * sent[0]] if events else [0, 0]
        variety = log1p(len(self.partners(node)))
        return [log1p(len(events)), *map(self.gap, marks), *map(self.lag, marks), variety, *directions]

    def of_pair(self, src, dst):
        events, sides = self.events(src, dst), ((src, dst), (dst, src))
        marks = self.marks(events, (1, 2, 3, 5, 10, 30))
        since = [
            NONE if mark is None else log1p(sum(event > mark for event in self.events(node)))
            for node in (src, dst)
            for mark in (marks[0], marks[2])
        ]
        shared = [
            log1p(sum(bool(self.events(partner, other)) for partner in list(self.partners(node))[:PARTNERS]))
            for node, other in sides
        ]
        partners = list(self.partners(src).items())[:PARTNERS]
        walks = sum((self.walk_sums(src, dst, each, met[0][1], 0) for each, met in partners), np.zeros(4))
        return [
            *self.of_node(src),
            *self.of_node(dst),
            log1p(len(events)),
            *map(self.gap, marks),
            *map(self.lag, marks),
            *(self.sign(mark, src) for mark in marks),
            2 * (src == dst),
            *since,
            *shared,
            *np.log1p(walks),
        ]

    def of_partners(self, node, other, side):
        for partner, meetings in list(self.partners(node).items())[:PARTNERS]:
            (place, event), theirs, others = meetings[0], self.events(partner), self.events(other) or [None]
            sent = [self.graph.src[each] == node for _, each in meetings]
            before = [each for each in theirs if self.graph.time[each] < self.graph.time[event]]
            with_other = self.events(partner, other)
            last = with_other[0] if with_other else None
            yield [
                *(self.gap(event), self.lag(event), log1p(place), log1p(len(meetings))),
                *(2 * sent[0], 2 * np.mean(sent), log1p(len(theirs)), log1p(len(theirs) - len(before))),
                *map(self.lag, self.marks(theirs, (1, 5))),
                self.apart(theirs[-1], others[-1]),
                self.apart(before[0] if before else None, others[0]),
                3 * (partner == other),
                *(log1p(len(with_other)), self.gap(last), self.lag(last), self.sign(last, partner)),
                self.apart(last, event),
                *np.log1p(self.walk_sums(node, other, partner, event, side)),
            ]


@pytest.mark.parametrize("seed", range(3))
def test_the_evidence_matches_a_scan(seed, tmp_path):
    dataset = write_stream(tmp_path / "data", *random_events(events=150, nodes=12, timestamps=40, seed=seed))
    workspace, random = open_workspace(config_of(dataset, tmp_path)), np.random.default_rng(seed)
    graph = workspace.graph
    src, dst = random.choice(
        [*range(graph.nodes), 1 << 32], (2, 40)
    )  # the last as `predict` numbers a new one
    times = random.choice(graph.time, 40) + random.integers(2, size=40)
    queries = Queries.of(torch.tensor(src), torch.tensor(dst)[:, None], torch.tensor(times))
    view = GraphView(workspace.stream, workspace.tables, (0, 0))
    ends = torch.cat([queries.src.queries, queries.dst.queries], dim=1)
    found = Counting(view, queries, ends, PARTNERS).evidence(["history", "shared", "walks"])
    assert found.of_partners.isfinite().all()  # an empty slot's weight is 0, which would not hide a NaN
    for row, pair in enumerate(zip(src, dst, strict=True)):
        scan = Scan(graph, workspace.stream.scale.unit, times[row])
        np.testing.assert_allclose(found.of_pairs[row], scan.of_pair(*pair), rtol=1e-5)
        for side in (0, 1):
            real = found.of_partners[side, row][found.mask[side, row]]
            expected = list(scan.of_partners(pair[side], pair[1 - side], side))
            np.testing.assert_allclose(real.flatten(), np.ravel(expected), rtol=1e-5)


@every_evidence
def test_scores_ignore_how_nodes_are_numbered(evidence, tmp_path):
    """An import numbers nodes as they first occur, so a number would tell when a new one is due."""
    src, dst, time = random_events()
    numbers = np.random.default_rng(0).permutation(30)
    plain = write_stream(tmp_path / "a", src, dst, time, nodes=30, node_width=0)
    renumbered = write_stream(tmp_path / "b", numbers[src], numbers[dst], time, nodes=30, node_width=0)
    scores = [
        true_pair_scores(open_workspace(config_of(each, tmp_path, evidence=evidence)))
        for each in (plain, renumbered)
    ]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("off", "widths"),
    [
        *((switch, (6, 5)) for switch in SWITCHES),
        *((None, widths) for widths in [(0, 0), (6, 0), (0, 5), (5, 5)]),
    ],
)
@pytest.mark.parametrize("batch", [0, 8], ids=["no history", "history"])
@every_evidence
def test_every_parameter_learns_in_bf16(evidence, off, widths, batch, tmp_path):
    dataset = write_stream(tmp_path / "data", *random_events(), node_width=widths[0], event_width=widths[1])
    workspace = open_workspace(config_of(dataset, tmp_path, {f"model.{off}": False} if off else {}, evidence))
    task, model = workspace.task, workspace.model
    loader = workspace.loader(lambda events: task.training_candidates(events, 0))
    inputs = inputs_for(loader, workspace.schedule(range(240), 16 if batch else 1)[batch])
    with autocast("bf16", workspace.group.device):
        output = inputs.run(model, None)
    loss_of(workspace, inputs, output).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def auc_on(dataset, run, evidence, changes=None):
    settings = {"model.dim": 16, "train": {"batch_size": 100, "epochs": 4, "lr": 0.01}, **(changes or {})}
    return train(config_of(dataset, run, settings, evidence))["test"]["transductive"]["auc"]


@every_evidence
def test_it_learns_who_repeats_whom(evidence, tmp_path):
    """Each of 100 users keeps to one of 100 items, so that no node alone tells anything."""
    users = np.random.default_rng(0).integers(100, size=2000)
    dataset = write_stream(
        tmp_path / "data", users, 100 + users, np.arange(2000), node_width=0, event_width=0
    )
    assert auc_on(dataset, tmp_path / "run", evidence) > 0.99


@every_evidence
def test_it_matches_new_nodes_by_their_vectors(evidence, tmp_path):
    """Every node has one event, and the two ends' vectors are alike."""
    random = np.random.default_rng(0)
    features = np.tile(random.normal(size=(2000, 32)), (2, 1)) + 0.5 * random.normal(size=(4000, 32))
    events = np.arange(2000)
    dataset = write_stream(tmp_path / "data", events, 2000 + events, events, node_features=features)
    assert auc_on(dataset, tmp_path / "run", evidence) > 0.98
    assert (
        auc_on(dataset, tmp_path / "blind", evidence, {"model.likeness": False, "model.modalities": False})
        < 0.98
    )


def test_it_is_the_default():
    assert Config().model.name == "moment_pair"
