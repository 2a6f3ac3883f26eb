"""`task.rank`, against figures worked out from `predict` and from the mirrored dataset."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import dytag_dist as dytag
from dytag_dist.cli.summary import summary
from dytag_dist.distributed.control import Control
from dytag_dist.experiments.reporting.examples import example_section
from dytag_dist.graph.batches import as_tensor
from dytag_dist.runs.checkpoints import best_checkpoint
from dytag_dist.runs.run_folder import RunFolder
from tests.support.runs import open_workspace, tiny_config, train

WHOLE = {"train.max_steps": 3, "eval.candidates": "all"}
SPREAD = {"model.evidence": "spread", "model.hidden": 32}  # wide enough for no ties


@pytest.fixture(scope="module")
def events():
    users, items = np.random.default_rng(0).integers([[9], [14]], size=(2, 200))
    return pd.DataFrame(
        {"src": [f"u{n}" for n in users], "dst": [f"i{n}" for n in items], "time": range(200)}
    )


@pytest.fixture(scope="module")
def dataset(events, tmp_path_factory):
    dytag.import_dataset(events, folder := tmp_path_factory.mktemp("ends") / "data")
    return folder


@pytest.mark.parametrize("negatives", ["random", "historical"])
@pytest.mark.parametrize("model", ["moment_pair", "tgn"])
def test_sources_are_ranked_and_are_the_false_ends(model, negatives, dataset, events, tmp_path):
    changes = WHOLE | {"task.rank": "source", "eval.negatives": negatives}
    changes |= SPREAD if model == "moment_pair" else {}
    metrics = train(config := tiny_config(dataset, tmp_path, model, changes))
    workspace, run = open_workspace(config), dytag.load_run(tmp_path)
    period, figures = as_tensor(workspace.splits.periods["test"]), metrics["test"]["transductive"]
    test, ids = events.iloc[period], np.array(workspace.data.dataset.read("nodes", ["id"])["id"])
    true = run.predict(test)["score"]
    pairs = test[["dst", "time"]].merge(events[["src"]].drop_duplicates(), how="cross")
    ranks = (run.predict(pairs)["score"].to_numpy().reshape(-1, 9) > true.to_numpy()[:, None] + 1e-7).sum(1)
    assert figures["mrr"] == pytest.approx(np.mean(1 / (1 + ranks)))
    if negatives == "random":
        false = test.assign(src=ids[workspace.task.evaluation_candidates(period, "test").candidates[:, 1]])
        assert (false["src"] != test["src"]).all() and {*false["src"]} <= {*events["src"]}
    else:
        src, dst = ids[workspace.task.past_negatives(period, "test")].T
        false = test.assign(src=src, dst=dst)
    scores = np.r_[true, run.predict(false)["score"]]
    assert figures["ap"] == pytest.approx(average_precision_score(np.repeat([1, 0], len(test)), scores))
    text = summary(metrics | {"run": ""})
    assert "against all 9 sources" in text and "most active lately" in text


def test_the_rules_answer_as_on_the_mirrored_dataset_and_both_ends_are_pooled(dataset, events, tmp_path):
    dytag.import_dataset(events.rename(columns={"src": "dst", "dst": "src"}), tmp_path / "mirror")
    mirrored = train(tiny_config(tmp_path / "mirror", tmp_path / "run", "edgebank", WHOLE))
    found = {
        rank: train(tiny_config(dataset, tmp_path / rank, "edgebank", WHOLE | {"task.rank": rank}))
        for rank in ("destination", "source", "both")
    }
    for rule in (None, *mirrored["baselines"]):
        forward, reverse, both, expected = (
            (each["baselines"][rule] if rule else each)["test"]["transductive"]
            for each in (*found.values(), mirrored)
        )
        assert reverse["mrr"] == pytest.approx(expected["mrr"])
        assert both["mrr"] == pytest.approx((forward["mrr"] + reverse["mrr"]) / 2)
        assert both["ranked_events"] == 2 * both["events"] and both["ap"] == forward["ap"]
    text = summary(found["both"] | {"run": ""})
    assert "all 14 destinations and all 9 sources" in text and "Both ends are pooled" in text


def test_example_lists_show_each_end_as_recommend_does(dataset, tmp_path):
    train(config := tiny_config(dataset, tmp_path, "moment_pair", WHOLE | SPREAD | {"task.rank": "both"}))
    tables = example_section(config, best_checkpoint(RunFolder(str(tmp_path))), Control()).tables
    assert len(tables) == 4
    for table, (asking, ranked) in zip(tables, [("src", "dst"), ("dst", "src")] * 2, strict=True):
        asker, time = table.title.removeprefix("For ").split(", at ")
        query = pd.DataFrame({asking: [asker], "time": [int(time)]})
        expected = dytag.load_run(tmp_path).recommend(query, sources=ranked == "src")[ranked]
        assert [row[3] for row in table.rows if row[3]] == list(expected)
        assert table.notes[0].startswith("The true source" if ranked == "src" else "The true destination")
