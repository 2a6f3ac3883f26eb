"""What holds for every registered model."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dytag_dist as dytag
from dytag_dist.config import with_changes
from dytag_dist.errors import DataError
from dytag_dist.models.registry import MODELS, model_class
from dytag_dist.runs.checkpoints import open_checkpoint
from dytag_dist.runs.run_folder import RunFolder
from tests.support.inference import assert_close, evaluation_scores, events_frame, short_run

pytestmark = pytest.mark.parametrize("model", MODELS)
COLUMNS = ["src", "dst", "time"]


@pytest.fixture(scope="module")
def continuations(events, dataset, tmp_path_factory):
    """Two appended copies, whose new events begin at the old end, and all the events of the first."""
    folder, copies, end = tmp_path_factory.mktemp("continued"), [], events["time"].max()
    for seed in (2, 1):
        later = events_frame(48, nodes=30, seed=seed)
        later["time"] += end - later["time"].min()
        copies.insert(0, str(shutil.copytree(dataset, folder / str(seed))))
        dytag.import_dataset(later, copies[0], append=True)
    return copies, pd.concat([events, later], ignore_index=True)


def test_predict_gives_the_evaluations_scores_in_any_order_and_grouping(model, run_of, events):
    run = run_of(model)
    expected, shuffled = evaluation_scores(run), events[COLUMNS].sample(frac=1, random_state=0)
    answers = run.predict(shuffled)
    assert answers[COLUMNS].equals(shuffled)
    assert_close(answers["score"], expected[shuffled.index])
    few = shuffled[:7]
    assert_close(dytag.load_run(run.path, {"eval.batch_size": 3}).predict(few)["score"], expected[few.index])


@pytest.mark.parametrize("end", [None, "source", "destination"])
def test_a_classifier_predicts_the_evaluations_scores(model, end, run_of, dataset, events, tmp_path):
    if model == "edgebank":
        pytest.skip("it only recalls pairs")
    of_nodes = {"name": "node_classification", "node": end, "encoder_run": run_of(model).path}
    run = short_run(dataset, tmp_path, model, {"task": of_nodes if end else {"name": "edge_classification"}})
    answers = run.predict(events[COLUMNS], every_class=True)
    assert_close(answers.filter(like="score_"), evaluation_scores(run))
    if end == "source" and model in ("dygformer", "tcl", "cawn", "tpnet"):
        with pytest.raises(DataError, match="--dst"):
            run.predict(events[["src", "time"]])
    elif end == "source":
        assert_close(run.predict(events[["src", "time"]])["score"], answers["score"])


def test_unseen_nodes_have_no_history_whatever_else_is_asked(model, run_of, events):
    run, strangers = run_of(model), [f"new{number}" for number in range(12)]
    queries = pd.DataFrame({"src": "n0", "dst": strangers, "time": events["time"].max() + 1})
    together = run.predict(queries)
    assert together["dst_unseen"].all()
    assert_close(run.predict(queries[-2:])["score"], together["score"][-2:])
    assert_close(together["score"], [together["score"][0]] * 12)


def test_recommend_agrees_with_brute_force(model, run_of, events):
    run, past, end = run_of(model), events["time"][125], events["time"].max()
    queries = pd.DataFrame({"src": ["n1", "n0", "new", "n5"], "time": [end + 9, past, end + 9, past]})
    pairs = queries.merge(events.groupby("dst")["time"].min().rename("first").reset_index(), how="cross")
    looped = pairs["src"].map(events.query("src == dst").groupby("src")["time"].min()) < pairs["time"]
    pairs = pairs[(pairs["first"] < pairs["time"]) & ((pairs["src"] != pairs["dst"]) | looped)][COLUMNS]
    pairs["score"] = run.predict(pairs)["score"]
    earlier = pairs.merge(events, on=["src", "dst"], suffixes=("", "_linked")).query("time_linked < time")
    unlinked = pairs[~(pairs["src"] + pairs["dst"]).isin(earlier["src"] + earlier["dst"])]
    in_blocks = dytag.load_run(run.path, {"eval.batch_size": 16})
    for exclude, allowed in ((False, pairs), (True, unlinked)):
        answers = in_blocks.recommend(queries, top=5, exclude_linked=exclude)
        assert answers["src"].tolist() == queries["src"].repeat(5).tolist()
        assert answers["rank"].tolist() == [1, 2, 3, 4, 5] * 4
        best = [allowed.loc[allowed["src"] == src, "score"].nlargest(5) for src in queries["src"]]
        assert_close(answers["score"], np.concatenate(best))
        named = answers.drop_duplicates(COLUMNS).merge(allowed, on=COLUMNS, suffixes=("", "_alone"))
        assert_close(named["score_alone"], answers["score"])


def test_an_append_changes_only_later_scores(model, run_of, events, continuations):
    run, (copies, whole) = run_of(model), continuations
    queries, so_far = whole[COLUMNS][100:], whole["time"][100:] <= events["time"].max()
    before, *after = (
        dytag.load_run(run.path, {"data.path": path}).predict(queries)["score"]
        for path in (run.config.data.path, *copies)
    )
    for scores in after:
        assert_close(scores[so_far], before[so_far])
    if not model_class(model).static:
        assert not np.allclose(*after, atol=1e-6, rtol=0)
        scale = open_checkpoint(RunFolder(run.path), run.metrics["best_step"]).shape.time
        config = with_changes(
            run.config,
            {"data": {"path": copies[0], "version": 2}, "train.time_scale": [scale.unit, scale.span]},
        )
        assert_close(after[0], evaluation_scores(run, config)[100:])
