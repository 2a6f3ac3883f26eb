"""The spread evidence against a scan of the events, and what `moment_pair` learns from it."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import dytag_dist as dytag
from dytag_dist.graph import spreading
from dytag_dist.graph.spreading import Reach
from dytag_dist.runs.resolving import resolve
from tests.support.runs import open_workspace, tiny_config, train
from tests.support.streams import write_stream

REACH, UNSEEN = Reach(partners=3, peers=5), 1 << 32


def size(value):
    return np.log2(1 + np.asarray(value, float)) / 4


def nearness(distance):
    return 4.5 - np.log2(1 + distance) / 5


class Scan:
    """From each node's list of earlier (event, other end), oldest first."""

    def __init__(self, graph, unit, now):
        self.graph, self.unit, self.now, self.cut = graph, unit, now, int((graph.time < now).sum())
        self.lists = defaultdict(list)
        for event, ends in enumerate(zip(graph.src[: self.cut], graph.dst[: self.cut], strict=True)):
            for node in set(ends):
                self.lists[node].append((event, sum(ends) - node))

    def gap(self, events, rank):
        return (
            nearness(8 * (self.now - self.graph.time[events[-rank]]) / self.unit)
            if len(events) >= rank
            else 0
        )

    def lag(self, events, rank):
        return nearness(self.cut - events[-rank]) if len(events) >= rank > 0 else 0

    def activity(self, node):
        events = [event for event, _ in self.lists[node]]
        sent = [self.graph.src[event] == node for event in events[-6:]] or [0]
        lags = [self.lag(events, rank) for rank in (1, 2, 4, 8, 16, 48, 160)]
        gaps = [self.gap(events, rank) for rank in (1, 2, 4, 16)]
        return [size(len(events)), self.lag(events, len(events)), sent[-1], np.mean(sent), *lags, *gaps]

    def history(self, asker, node):
        since = np.array([n for n, (_, other) in enumerate(self.lists[asker][::-1]) if other == node])
        events = [event for event, other in self.lists[asker] if other == node]
        if not events:
            return [0] * 13
        sent = [event for event in events if self.graph.src[event] == asker]
        counts = [len(events), len(sent), *(((scale / (scale + since)) ** 2).sum() for scale in (8, 64))]
        its_since = sum(event > events[-1] for event, _ in self.lists[node])
        return [
            *size(4 * np.array(counts)),
            *(self.lag(events, rank) for rank in (1, len(events))),
            *(nearness(count**2) for count in (since[0], its_since)),
            *(self.gap(each, 1) for each in (sent, sorted(set(events) - set(sent)))),
            *(self.gap(events, rank) for rank in (1, 2, 5)),
        ]

    def walks(self, asker, node):
        """Of two steps; and of three that end after the shared event, before it, or either."""
        latest = [other for _, other in self.lists[asker][::-1][: 4 * REACH.partners]]
        sums = np.zeros(4)
        for recency, partner in enumerate(list(dict.fromkeys(latest))[: REACH.partners]):
            followed = self.lists[partner][-REACH.peers :]
            for shared, peer in (each for each in followed if each[1] != asker):
                sums[0] += (peer == node) / len(followed)
                middle = [event for event, _ in self.lists[peer]].index(shared)
                for place, (_, other) in enumerate(self.lists[peer]):
                    if other == node and 0 < (apart := abs(place - middle)) <= 8:
                        sums[1 if place > middle else 2] += (
                            0.5**recency * 0.7 ** (apart - 1) / len(followed) ** 0.5
                        )
                        sums[3] += 1 / len(followed)
        return size(64 * sums)


@pytest.fixture(scope="module")
def workspace(small_dataset, tmp_path_factory):
    return open_workspace(tiny_config(small_dataset, tmp_path_factory.mktemp("run"), "moment_pair"))


@pytest.mark.parametrize("seed", range(3))
def test_the_numbers_equal_a_scan_of_the_earlier_events(seed, workspace):
    random, graph, parts = np.random.default_rng(seed), workspace.graph, spreading.PARTS
    nodes = [*range(graph.nodes), UNSEEN, 4096 + 3]  # the last shares a slot of the hash table with node 3
    askers, candidates = random.choice(nodes, 12), random.choice(nodes, (12, 40))
    times = random.choice(graph.time, 12) + random.integers(2, size=12)
    of_askers, found = workspace.stream.spread(*map(torch.tensor, (askers, times, candidates)), REACH)
    walks = [parts["shared"].start, *(parts["walks"].start + number for number in (0, 1, 5))]
    for row, asker in enumerate(askers):
        scan = Scan(graph, workspace.stream.scale.unit, times[row])
        np.testing.assert_allclose(of_askers[row, :15], scan.activity(asker), atol=0.025)
        for numbers, node in zip(found[row], candidates[row], strict=True):
            ours = [*numbers[:15], *numbers[parts["history"]], *numbers[walks]]
            expected = [*scan.activity(node), *scan.history(asker, node), *scan.walks(asker, node)]
            np.testing.assert_allclose(ours, expected, atol=0.025)  # the kernel's logarithm is approximate


def test_a_candidate_has_the_same_numbers_alone_as_in_the_catalogue(workspace):
    stream, nodes = workspace.stream, torch.arange(workspace.graph.nodes)
    _, together = stream.spread(nodes[:1], stream.time[-1:], nodes[None], REACH)
    _, alone = stream.spread(nodes * 0, stream.time[-1].expand(len(nodes)), nodes[:, None], REACH)
    assert torch.equal(together[0], alone[:, 0])


def hits_on(dataset, run, changes=None):
    settings = {"model": {"dim": 16, "hidden": 16}, "train": {"batch_size": 50, "epochs": 4, "lr": 0.02}}
    config = tiny_config(
        dataset, run, "moment_pair", settings | {"eval.ranked_events": 150} | (changes or {})
    )
    return train(config)["test"]["transductive"]["hits@1"]


def test_it_ranks_first_what_others_took_next(tmp_path):
    """Each user takes six consecutive items of a ring, and only once."""
    users, steps = np.divmod(np.arange(2400), 6)
    items = (np.random.default_rng(0).integers(60, size=400)[users] + steps) % 60
    dataset = write_stream(
        tmp_path / "data", users, 400 + items, np.arange(2400), node_width=0, event_width=0
    )
    assert hits_on(dataset, tmp_path / "run") > 0.75  # a sixth of the events are a user's first
    assert hits_on(dataset, tmp_path / "blind", {"model.walks": False, "model.history": False}) < 0.6


def resolved(dataset, run, changes):
    return resolve(dytag.make_config({"data.path": dataset, "run.dir": str(run)} | changes)).config


@pytest.mark.parametrize(
    ("changes", "evidence", "metric", "schedule"),
    [
        ({}, "spread", "mrr", "halving"),
        (
            {"model.walks": False, "eval.metric": "ap", "train.schedule": "constant"},
            "spread",
            "ap",
            "constant",
        ),
        ({"model.alpha": 0.3}, "pairwise", "ap", "constant"),
        ({"task.name": "edge_classification"}, "pairwise", "f1", "constant"),
        ({"task.name": "edge_classification", "model.evidence": "spread"}, "spread", "f1", "constant"),
    ],
)
def test_the_defaults_follow_the_task_and_the_keys(
    changes, evidence, metric, schedule, small_dataset, tmp_path
):
    config = resolved(small_dataset, tmp_path, changes)
    assert (config.model.evidence, config.eval.metric) == (evidence, f"transductive.{metric}")
    assert config.train.schedule == schedule
    assert resolve(config).config == config


def test_a_default_run_ranks_the_catalogue_embeds_and_serves_a_classifier(small_dataset, tmp_path):
    run = dytag.train(resolved(small_dataset, tmp_path / "run", {"train.epochs": 1}))
    assert run.metrics["candidates"] == "all"
    assert (
        run.metrics["test"]["transductive"]["ranked_events"] == run.metrics["test"]["transductive"]["events"]
    )
    embeddings = np.stack(run.embed()["embedding"])
    assert embeddings.shape == (30, 128)
    assert len(np.unique(embeddings, axis=0)) == 30
    task = {"name": "node_classification", "encoder_run": run.path, "node": "destination"}
    classifier = dytag.train(resolved(small_dataset, tmp_path / "classes", {"task": task, "train.epochs": 1}))
    assert 0 < classifier.metrics["test"]["transductive"]["auc"] < 1
