import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dytag_dist.models.tgn import TGN
from dytag_dist.tasks.training_negatives import MIXTURES, LinkObjective
from tests.support.runs import open_workspace, step_values, tiny_config, train


def questions(dataset, run, events, changes):
    workspace = open_workspace(tiny_config(dataset, run, "moment", changes))
    return workspace, workspace.task.training_candidates(torch.tensor(events), 0)


@pytest.mark.parametrize("rank", ["destination", "source"])
@pytest.mark.parametrize("negatives", MIXTURES)
def test_each_node_is_drawn_as_often_as_its_stated_chance(negatives, rank, small_dataset, tmp_path):
    changes = {"train.negatives": negatives, "train.negative_count": 4000, "task.rank": rank}
    workspace, asked = questions(small_dataset, tmp_path, [0, 60, 150], changes)
    ends = workspace.stream.src if rank == "source" else workspace.stream.dst
    pool = ends[workspace.splits.train_events].unique()
    assert asked.candidates[:, 0].tolist() == ends[[0, 60, 150]].tolist()
    for drawn, log_odds in zip(asked.candidates[:, 1:], asked.log_odds[:, 1:], strict=True):
        shares = drawn.bincount()[drawn] / len(drawn)
        np.testing.assert_allclose(shares, log_odds.exp() / len(pool), atol=0.025)
    assert asked.log_odds[0].abs().max() < 1e-6  # without history, every draw is uniform
    assert asked.log_odds[2].max() > 0.5


def test_a_withheld_node_is_never_drawn(small_dataset, tmp_path):
    changes = {"train.negatives": "mixed", "split.withheld_nodes": 0.2}
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, "moment", changes))
    asked = workspace.task.training_candidates(workspace.splits.train_events, 0)
    assert asked.log_odds.isfinite().all()
    assert (workspace.splits.first_seen[asked.candidates] == 0).all()


def test_historical_negatives_are_earlier_pairs_that_are_now_absent(small_dataset, tmp_path):
    events = list(range(100, 130))
    workspace, asked = questions(
        small_dataset, tmp_path, events, {"train.negatives": "historical", "train.negative_count": 3}
    )
    graph = workspace.graph
    pairs = np.stack([graph.src, graph.dst], axis=1)
    for event, askers, candidates in zip(
        events, asked.askers.tolist(), asked.candidates.tolist(), strict=True
    ):
        true, *false = map(list, zip(askers, candidates, strict=True))
        assert true == pairs[event].tolist()
        for pair in false:
            assert pair in pairs[graph.time < graph.time[event]].tolist()
            assert pair not in pairs[graph.time == graph.time[event]].tolist()


def test_both_ends_ask_in_turn_whatever_the_batch(small_dataset, tmp_path):
    changes = {"task.rank": "both", "train.negatives": "mixed"}
    workspace, asked = questions(small_dataset, tmp_path, list(range(160)), changes)
    assert 60 < asked.reverse.sum() < 100
    queries = workspace.model.queries(asked, workspace.stream.time[:160])
    assert torch.equal(queries.nodes[queries.src.queries[:, 0]], workspace.stream.src[:160])
    assert torch.equal(queries.nodes[queries.dst.queries[:, 0]], workspace.stream.dst[:160])
    alone = workspace.task.training_candidates(torch.tensor([77]), 0)
    assert torch.equal(alone.candidates[0], asked.candidates[77])


def test_the_softmax_learns_the_true_log_odds_from_biased_draws():
    generator, true, drawn = (
        torch.Generator().manual_seed(0),
        torch.tensor([0.5, 0.3, 0.15, 0.05]),
        torch.tensor([0.1, 0.2, 0.3, 0.4]),
    )
    nodes = torch.cat(
        [
            chances.expand(20_000, -1).multinomial(count, True, generator=generator)
            for chances, count in ((true, 1), (drawn, 4))
        ],
        dim=1,
    )
    scores, objective = torch.zeros(4, requires_grad=True), LinkObjective("mixed", 4, "softmax")
    optimizer = torch.optim.Adam([scores], 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        objective.losses(scores[nodes], (4 * drawn).log()[nodes]).mean().backward()
        optimizer.step()
    torch.testing.assert_close(scores.detach(), (4 * true).log(), atol=0.06, rtol=0)


@pytest.mark.parametrize("model", ["tgn", "dygformer"])
def test_any_model_trains_against_many_negatives_on_any_number_of_workers(
    model, gloo, small_dataset, tmp_path
):
    changes = {
        "train": {"negatives": "mixed", "negative_count": 5, "max_steps": 6},
        "task.rank": "both",
        "eval.enabled": False,
    }
    alone, shared = (tiny_config(small_dataset, tmp_path / name, model, changes) for name in ("1", "2"))
    train(alone)
    gloo.run(2, train, shared)
    np.testing.assert_allclose(step_values(shared), step_values(alone), rtol=2e-3)


class Hinged(TGN):
    def losses(self, logits, targets):
        return 7 + 0 * F.relu(1 - logits[:, 0, 0] + logits[:, 1, 0])


def test_a_model_may_bring_its_own_loss(small_dataset, tmp_path):
    config = tiny_config(
        small_dataset, tmp_path, f"{__name__}:Hinged", {"train.max_steps": 2, "eval.enabled": False}
    )
    train(config)
    np.testing.assert_allclose(step_values(config)[:, 0], 7, rtol=1e-6)
