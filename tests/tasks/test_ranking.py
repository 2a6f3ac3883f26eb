"""Ranks in the whole catalogue, against plain loops over the events."""

import numpy as np
import pytest
import torch

from dytag_dist.config import with_changes
from dytag_dist.errors import ConfigError
from dytag_dist.graph.batches import EventBatch, as_tensor
from dytag_dist.tasks.ranking import Ranking
from dytag_dist.training import passes
from dytag_dist.training.candidate_scores import candidate_scorer
from tests.support.runs import open_workspace, tiny_config
from tests.support.scoring import evaluator, validation, validation_of
from tests.support.streams import random_events, write_stream

ALL = {"eval.candidates": "all"}


def plain_rivals(asking, ranked, time, event, exclude_linked):
    own, now = asking == asking[event], time[event]
    nodes = set(range(1 + max(asking.max(), ranked.max()))) if set(asking) & set(ranked) else set(ranked)
    nodes -= set(ranked[own & (time <= now if exclude_linked else time == now)])
    return nodes if asking[event] in ranked[own & (time < now)] else nodes - {asking[event]}


@pytest.mark.parametrize("end", ["destination", "source"])
@pytest.mark.parametrize("exclude_linked", [False, True])
@pytest.mark.parametrize("sides", [1, 2])
def test_rivals_are_all_nodes_of_that_side_but_the_true_ones(sides, exclude_linked, end, tmp_path):
    src, dst, time = random_events(seed=sides)
    dst = dst + 30 * (sides - 1)
    changes = ALL | {"eval.exclude_linked": exclude_linked}
    config = tiny_config(write_stream(tmp_path / "data", src, dst, time), tmp_path, changes=changes)
    workspace, ends = open_workspace(config), (src, dst) if end == "destination" else (dst, src)
    ranking = Ranking(config, workspace.graph, workspace.stream, end)
    events = ranking.sample(torch.arange(240))
    repeats = [((src == src[e]) & (dst == dst[e]) & (time < time[e])).any() for e in range(240)]
    assert events.tolist() == [e for e in range(240) if not (exclude_linked and repeats[e])]
    sampled = Ranking(with_changes(config, {"eval.candidates": 9}), workspace.graph, workspace.stream, end)

    def rivals(ranking, event, block):
        return ranking.nodes(event, block)[:, 1:][ranking.is_rival(event, block)].tolist()

    for event in events.split(1):
        expected = plain_rivals(*ends, time, int(event), exclude_linked)
        assert rivals(ranking, event, slice(7)) + rivals(ranking, event, slice(7, None)) == sorted(expected)
        assert set(rivals(sampled, event, slice(None))) <= expected | {ends[0][int(event)]}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("tgn", {}),
        ("moment", {}),
        ("moment_pair", {"model.evidence": "pairwise"}),
        ("moment_pair", {"model.hidden": 64}),
    ],
)
@pytest.mark.parametrize("batch_size", [4, 1000])
def test_ranks_in_blocks_are_those_of_one_pass(model, changes, batch_size, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, model, ALL | changes | {"eval.batch_size": batch_size})
    workspace = open_workspace(config)
    period, graph = workspace.splits.periods["validation"], workspace.graph
    loader = workspace.loader(
        lambda events: torch.cat(
            [workspace.stream.dst[events, None], torch.arange(30).repeat(len(events), 1)], 1
        )
    )
    outputs = evaluator(workspace).outputs(loader, period, evaluator(workspace).replay(), "validation")
    scores = torch.cat([output.logits[..., 0] for _, output in outputs])
    rivals = [sorted(plain_rivals(graph.src, graph.dst, graph.time, event, False)) for event in period]
    ranks = np.array([1 + (row[1:][each] > row[0]).sum() for row, each in zip(scores, rivals, strict=True)])
    found = validation(workspace)["transductive"]
    assert found["mrr"] == pytest.approx(found["tgb_mrr"])
    assert found["mrr"] == pytest.approx(np.mean(1 / ranks))
    assert found["ndcg@10"] == pytest.approx(np.mean((ranks <= 10) / np.log2(1 + ranks)))


@torch.no_grad()
def test_sources_are_scored_as_the_pairs_that_they_make(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, changes=ALL))
    workspace.model.eval()
    events, nodes = torch.arange(200, 210), torch.arange(30)
    ranking = Ranking(workspace.config, workspace.graph, workspace.stream, "source")
    scored = candidate_scorer(workspace, ranking)(EventBatch(events, 0), None, lambda *_: None)
    found = torch.cat([scores for _, _, scores in scored])
    for node in nodes[::7]:
        loader = workspace.loader(
            lambda each: workspace.stream.dst[each, None],
            sources=lambda each, node=node: node.repeat(len(each)),
        )
        ((_, output),) = evaluator(workspace).outputs(loader, events, None, "test")
        torch.testing.assert_close(found[:, 1 + node], output.logits[:, 0, 0])


@pytest.mark.parametrize("model", ["tgn", "moment"])
def test_a_candidate_is_embedded_once_for_each_time(model, tmp_path):
    events = np.arange(400)
    dataset = write_stream(tmp_path / "data", events % 7, 7 + events % 150, events // 20)
    workspace = open_workspace(tiny_config(dataset, tmp_path, model, ALL | {"eval.batch_size": 20}))
    memory, asked = evaluator(workspace).replay(), []
    workspace.model.register_forward_pre_hook(lambda _, given: asked.append(given[0]))
    evaluator(workspace).measure("validation", memory)
    ranking = [queries for queries in asked if queries.dst.slots.shape[1] > 2]
    assert (
        max(len(queries.nodes) for queries in ranking) <= 40 + 7 + 20
    )  # a block, the sources, the true ones
    false = [node for queries in ranking for node in queries.nodes[queries.times == 15].tolist() if node > 26]
    assert sorted(false) == list(range(27, 157))


@pytest.mark.parametrize("model", ["tgn", "moment_pair"])
def test_ranks_ignore_the_workers(model, gloo, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, model, ALL | {"eval.exclude_linked": True})
    expected = validation_of(config)
    for changes in ({}, {"eval.batch_size": 13}):
        for found in gloo.run(3, validation_of, with_changes(config, changes)):
            for part, figures in expected.items():
                assert found[part].get("mrr") == pytest.approx(figures.get("mrr"))


@pytest.mark.parametrize("evidence", ["spread", "pairwise"])
def test_a_pass_follows_the_free_memory(evidence, small_dataset, tmp_path, monkeypatch):
    config = tiny_config(small_dataset, tmp_path, "moment_pair", ALL | {"model.evidence": evidence})
    workspace, sizes = open_workspace(config), []
    (ranking,) = workspace.task.rankings(selecting=False)
    monkeypatch.setitem(passes._MOST_PAIRS, "cpu", 1 << 20)  # as on a GPU
    for free in (0, 100 << 20, 200 << 20):
        monkeypatch.setattr(passes, "_free_bytes", lambda _, free=free: free)
        sizes.append(passes.pairs_at_once(workspace, ranking.catalogue))
    assert sizes[0] == 2000 < sizes[1] == pytest.approx(sizes[2] / 2, abs=1)


def test_slices_count_each_ends_strictly_earlier_events(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path))
    graph, slices = workspace.graph, workspace.task.slices(as_tensor(range(240)))
    for end, nodes in (("source", graph.src), ("destination", graph.dst)):
        involved = (graph.src == nodes[:, None]) | (graph.dst == nodes[:, None])
        counts = (involved & (graph.time < graph.time[:, None])).sum(1)
        for level, name in enumerate(("new", "quiet", "active")):
            assert slices[f"{name}_{end}"].tolist() == (np.digitize(counts, [1, 10]) == level).tolist()


@pytest.mark.parametrize("value", ["every", 0])
def test_candidates_are_a_count_or_all(value, small_dataset, tmp_path):
    with pytest.raises(ConfigError, match=r"^eval\.candidates: should be `all`, or a whole number above 0$"):
        tiny_config(small_dataset, tmp_path, changes={"eval.candidates": value})
