import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from dytag_dist.api.training import evaluate
from dytag_dist.config import with_changes
from dytag_dist.errors import ConfigError
from dytag_dist.graph.batches import EventBatch, as_tensor
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.tasks.ranking import standings
from tests.support.runs import figures, open_workspace, tiny_config, train
from tests.support.scoring import evaluator, inputs_for, true_pair_scores, validation, validation_of
from tests.support.streams import write_stream

HARD = {"eval.negatives": "historical", "eval.candidates": 12}


def flat(metrics):
    return {(part, name): value for part, values in metrics.items() for name, value in values.items()}


@torch.no_grad()
def score_alone(workspace, event, source, destinations):
    ends = {"candidates": lambda _: destinations[None], "sources": lambda _: source[None]}
    loader = workspace.loader(**ends)
    inputs = inputs_for(loader, EventBatch(torch.tensor([event]), event))
    return inputs.run(workspace.model.eval(), None).logits[0, :, 0]


@pytest.mark.parametrize("kind", ["historical", "inductive"])
def test_past_negatives_give_the_figures_of_their_pairs_scored_one_by_one(kind, small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, changes={"eval.negatives": kind}))
    period, stream = workspace.splits.periods["validation"], workspace.stream
    pairs = workspace.task.past_negatives(as_tensor(period), "validation")
    false = [score_alone(workspace, e, pair[0], pair[1:]) for e, pair in zip(period, pairs, strict=True)]
    truth, scores = np.repeat([1, 0], len(period)), torch.cat([true_pair_scores(workspace, period), *false])
    found = validation(workspace)["transductive"]
    assert found["ap"] == pytest.approx(average_precision_score(truth, scores), abs=2e-3)
    assert found["auc"] == pytest.approx(roc_auc_score(truth, scores), abs=2e-3)
    trained = set(map(tuple, torch.stack([stream.src, stream.dst], 1)[: period.start].tolist()))
    known = [tuple(pair) in trained for pair in pairs[10:].tolist()]
    assert any(known) == (kind == "historical")


@pytest.mark.parametrize("protocol", ["strict", "published"])
def test_ranking_in_small_parts_equals_scoring_all_candidates_at_once(protocol, small_dataset, tmp_path):
    changes = {"protocol": protocol, "eval.candidates": 12, "eval.batch_size": 14}
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, "mpfa", changes))
    period = workspace.splits.periods["validation"]
    (ranking,) = workspace.task.rankings(selecting=False)
    loader = workspace.loader(ranking.nodes)
    outputs = evaluator(workspace).outputs(loader, period, evaluator(workspace).replay(), "validation")
    scores = torch.cat([output.logits[..., 0] for _, output in outputs])
    ranks = (scores >= scores[:, :1]).sum(1).numpy()

    memory, pairs = evaluator(workspace).replay(), []
    workspace.model.register_forward_hook(lambda _, __, output: pairs.append(output.logits.shape[:2]))
    found = evaluator(workspace).measure("validation", memory)["transductive"]
    assert (found["mrr"], found["hits@3"]) == pytest.approx((np.mean(1 / ranks), np.mean(ranks <= 3)))
    assert max(events for events, width in pairs if width == 13) == 2
    plain = validation_of(with_changes(workspace.config, {"eval.candidates": None}))["transductive"]
    assert plain.items() < found.items()


def test_one_score_for_all_ranks_as_chance(tmp_path):
    events = np.arange(300)
    dataset = write_stream(tmp_path / "data", events % 7, 7 + events % 150, events)
    workspace = open_workspace(tiny_config(dataset, tmp_path, "jodie", {"eval.ranked_events": 9}))
    workspace.model.decoder.output.weight.data.zero_()
    found = validation(workspace)["transductive"]
    chance = {"mrr": np.mean(1 / np.arange(1, 102)), "hits@1": 1 / 101, "hits@10": 10 / 101, "auc": 0.5}
    assert {name: found[name] for name in chance} == pytest.approx(chance)
    assert (found["ranked_events"], found["events"]) == (9, 45)


def test_a_score_that_is_no_number_ranks_last_and_an_empty_slot_is_no_rival():
    scores, is_rival = (
        torch.tensor([[torch.nan, 0, 0, 0], [1, 1, 1, 2]]),
        torch.tensor([[1, 1, 1], [0, 1, 1]]),
    )
    assert standings(scores, is_rival.bool()).tolist() == [[3, 0], [1, 1]]


@pytest.mark.parametrize("protocol", ["strict", "published"])
def test_figures_ignore_the_workers_and_the_batch_size(protocol, gloo, small_dataset, tmp_path):
    config = tiny_config(
        small_dataset, tmp_path, "tgn", HARD | {"protocol": protocol, "eval.ranked_events": 20}
    )
    found = gloo.run(3, validation_of, with_changes(config, {"eval.batch_size": 13}))[0]
    assert flat(found) == pytest.approx(flat(validation_of(config)), abs=2e-3)


def test_a_finished_run_is_evaluated_in_other_ways(small_dataset, tmp_path):
    trained = figures(train(tiny_config(small_dataset, tmp_path, changes={"train.epochs": 1})))
    hard = evaluate(str(tmp_path), HARD)
    assert (hard["negatives"], hard["candidates"]) == ("historical", 12)
    assert hard["test"]["transductive"]["ap"] != trained["test", "transductive", "ap"]
    ranked = figures(evaluate(str(tmp_path), {"eval.metric": "mrr"}))
    assert trained.items() < ranked.items()
    assert 0 < ranked["test", "transductive", "mrr"] < 1
    with pytest.raises(ConfigError, match="hits@10"):
        evaluate(str(tmp_path), {"eval.metric": "hits@5"})


@pytest.mark.parametrize("metric", ["mrr", "ap"])
def test_validation_ranks_only_when_a_rank_selects_the_weights(metric, small_dataset, tmp_path):
    metrics = train(
        tiny_config(small_dataset, tmp_path, changes={"eval.metric": metric, "eval.candidates": 5})
    )
    validations = RunFolder(str(tmp_path)).validations()
    assert ("mrr" in validations[0]["metrics"]["transductive"]) == (metric == "mrr")
    assert metrics["validation"]["transductive"][metric] == max(entry["value"] for entry in validations)
    assert "mrr" in metrics["test"]["transductive"]
