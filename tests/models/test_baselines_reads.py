"""What the baselines read from the graph, against a scan of the events; and EdgeBank, which only reads."""

import numpy as np
import pytest
import torch

from dytag_dist.errors import ConfigError
from tests.support.runs import open_workspace, step_values, tiny_config, train
from tests.support.scoring import true_pair_scores


@pytest.fixture
def workspace(small_dataset, tmp_path):
    return open_workspace(tiny_config(small_dataset, tmp_path, "edgebank"))


def test_pair_histories_match_a_scan(workspace):
    graph, stream, random = workspace.graph, workspace.stream, np.random.default_rng(0)
    src, dst = random.choice([-1, 0, 1, 2, 3, graph.nodes - 1], (2, 300))
    times = random.choice(graph.time, 300) + random.integers(2, size=300)
    found = stream.pair_history(*map(torch.from_numpy, (src, dst, times)), 3)
    for row, time in enumerate(times):
        events = np.flatnonzero((graph.src == src[row]) & (graph.dst == dst[row]) & (graph.time < time))[::-1]
        assert found.counts[row] == len(events)
        assert found.events[row].tolist() == [*events, -1, -1, -1][:3]
        gaps = (time - graph.time[events[:3]]) / stream.scale.unit
        np.testing.assert_allclose(found.gaps[row][found.mask[row]], gaps, rtol=1e-6)
    assert found.counts.max() > 3


@pytest.mark.parametrize(("model", "built"), [("tgat", False), ("edgebank", True)])
def test_the_pair_index_is_built_only_for_a_model_that_asks(
    model, built, small_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv("DYTAG_CACHE", str(tmp_path / "cache"))
    true_pair_scores(open_workspace(tiny_config(small_dataset, tmp_path, model)), range(5))
    assert any((tmp_path / "cache").rglob("pairs.npy")) == built


@pytest.mark.parametrize("rate", [0.0, 0.3, 1e6])
def test_recent_draws_follow_their_weights(rate, workspace):
    graph, time = workspace.graph, workspace.graph.time[150] + 1
    drawn = workspace.stream.recent(torch.tensor([1, -1]), torch.tensor([time, time]), 20_000, rate, 12, 7)
    events = np.flatnonzero(((graph.src == 1) | (graph.dst == 1)) & (graph.time < time))[-12:]
    weights = np.zeros(graph.events)
    weights[events] = np.exp(
        -rate * (graph.time[events[-1]] - graph.time[events]) / workspace.shape.time.unit
    )
    shares = np.bincount(drawn.events[0], minlength=graph.events) / 20_000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.012)
    assert not shares[weights == 0].any()
    assert not drawn.mask[1].any()


@pytest.mark.parametrize("remembered", [1.0, 0.15])
def test_edgebank_recalls_the_pairs_of_its_window(remembered, small_dataset, tmp_path):
    workspace = open_workspace(
        tiny_config(small_dataset, tmp_path, "edgebank", {"model.remembered": remembered})
    )
    graph, expected = workspace.graph, []
    for src, dst, time in zip(graph.src, graph.dst, graph.time, strict=True):
        known = graph.time < time
        if known.any():
            known &= graph.time >= np.quantile(graph.time[known], 1 - remembered)
        expected.append((known & (graph.src == src) & (graph.dst == dst)).any())
    assert (true_pair_scores(workspace) > 0).tolist() == expected
    assert 0.05 < np.mean(expected) < 0.9


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_a_model_without_weights_runs_like_any_other(strategy, small_dataset, tmp_path):
    config = tiny_config(
        small_dataset, tmp_path, "edgebank", {"cluster.strategy": strategy, "train.epochs": 9}
    )
    metrics = train(config)
    assert metrics["test"]["transductive"]["auc"] > 0.6
    assert metrics["steps"] == 2 * metrics["best_step"]  # it stops when a validation first repeats itself
    assert not step_values(config)[:, 1].any()


def test_edgebank_refuses_to_classify(small_dataset, tmp_path):
    with pytest.raises(ConfigError, match="edgebank only recalls"):
        tiny_config(small_dataset, tmp_path, "edgebank", {"task.name": "edge_classification"})
