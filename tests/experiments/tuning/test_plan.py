import pytest

import dytag_dist as dytag
from dytag_dist.config import Config, with_changes
from dytag_dist.errors import ConfigError, RunError
from dytag_dist.experiments.tuning.plan import StudyPlan
from dytag_dist.models.registry import MODELS, model_settings
from tests.support.encoders import write_text_dataset
from tests.support.studies import SerialPool, study_config


@pytest.fixture
def plain(small_dataset, tmp_path):
    return with_changes(Config(), {"data.path": str(small_dataset), "run.dir": str(tmp_path / "study")})


@pytest.mark.parametrize("model", MODELS)
def test_a_models_default_space_holds_only_valid_points(plain, model):
    try:
        plan = StudyPlan(with_changes(plain, {"model.name": model}))
    except ConfigError as error:
        if "(empty)" in str(error):
            pytest.skip("it has nothing to tune")
        raise
    for point in plan.space.random_points(10):
        assert model_settings(with_changes(plan.config, point).model)
    assert plan.winner(plan.space.next_point([])) == plan.winner({})


def test_keys_that_the_user_sets_leave_the_default_space(plain):
    plain = with_changes(plain, {"model.name": "moment"})
    assert StudyPlan(plain).config.tune.dimensions.keys() == {
        "model.alpha",
        "model.dim",
        "model.neighbors",
        "train.lr",
    }
    plan = StudyPlan(with_changes(plain, {"model.dim": 16, "train.lr": 0.1}))
    assert plan.config.tune.dimensions.keys() == {"model.alpha", "model.neighbors"}
    with pytest.raises(ConfigError, match="nothing is left to search"):
        StudyPlan(with_changes(plain, {"model": {"dim": 8, "alpha": 0, "neighbors": 1}, "train.lr": 0.1}))


def test_each_searched_model_keeps_its_own_defaults(plain):
    plan = StudyPlan(with_changes(plain, {"tune.space.model.name": ["moment", "tgn"]}))
    assert plan.config.tune.trials == 2
    for name in ("moment", "tgn"):
        alone = StudyPlan(with_changes(plain, {"model.name": name})).winner({})
        assert plan.winner({"model.name": name}) == alone


def test_searching_a_key_of_the_pairwise_form_selects_it(plain):
    for key, evidence in (("alpha", "pairwise"), ("partners", "spread")):
        plan = StudyPlan(with_changes(plain, {f"tune.space.model.{key}": [1, 2]}))
        assert plan.winner({f"model.{key}": 2}).model.evidence == evidence


def test_a_search_over_models_keeps_the_form_that_it_began_with(plain, monkeypatch):
    given = with_changes(plain, {"tune.space.model.name": ["moment_pair", "tgn"]})
    plan = StudyPlan(given)
    assert plan.winner({"model.name": "moment_pair"}).model.evidence == "spread"
    plan.folder.begin(plan.config, plan.fingerprint, first_format=1)
    monkeypatch.setattr(StudyPlan, "has_begun", lambda _: True)
    old = StudyPlan(given).winner({"model.name": "moment_pair"})
    assert (old.model.evidence, old.train.lr, old.train.schedule) == ("pairwise", 0.003, "constant")
    assert StudyPlan(given).winner({"model.name": "tgn"}).model.name == "tgn"


def test_each_searched_form_keeps_its_own_rate(plain):
    plan = StudyPlan(with_changes(plain, {"tune.space.model.evidence": ["spread", "pairwise"]}))
    assert [plan.winner({"model.evidence": form}).train.lr for form in ("spread", "pairwise")] == [
        0.01,
        0.003,
    ]


def test_a_trial_is_short_sampled_and_blind_to_the_test_period_but_the_winner_is_not(plain):
    plan = StudyPlan(
        with_changes(plain, {"train.batch_size": 1, "tune": {"max_steps": 100, "max_events": 10}})
    )
    trial, winner = plan.trial({}, 0), plan.winner({})
    assert (trial.train.max_steps, trial.eval.every_steps, trial.eval.max_events) == (100, 25, 10)
    assert (winner.train.max_steps, winner.eval.every_steps, winner.eval.max_events) == (None, None, None)
    assert (trial.eval.test, winner.eval.test) == (False, True)


@pytest.mark.parametrize(
    ("changes", "grace"),
    [
        ({"train.batch_size": 8}, 3),  # epochs of 21 steps
        ({"train.batch_size": 1}, 2),  # and of 168
        ({"train.batch_size": 1, "tune.every_steps": 300}, 1),
        ({"train.batch_size": 1, "tune.every_steps": 300, "train.warmup_steps": 200}, 2),
        ({"train.batch_size": 1, "tune.max_steps": 100}, 1),
        ({"train.batch_size": 1, "tune.grace": 5}, 5),
    ],
)
def test_a_trial_is_judged_after_300_steps_or_a_quarter_of_its_length(plain, changes, grace):
    assert StudyPlan(with_changes(plain, changes)).config.tune.grace == grace


def test_a_stored_study_keeps_the_grace_that_was_its_default(small_dataset, tmp_path, monkeypatch):
    SerialPool(monkeypatch)
    config = study_config(small_dataset, tmp_path, {"tune": {"grace": None, "trials": 1}})
    assert StudyPlan(config).config.tune.grace == 1
    dytag.tune(config, {"tune.grace": 3})
    dytag.tune(config, {"tune.trials": 2})
    assert StudyPlan(config).folder.config().tune.grace == 3


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        ({"model.dmi": [8]}, {}, "did you mean model.dim"),
        ({"model.dim": {"low": 8.0, "high": 16.5}}, {"tune.sampler": "tpe"}, "valid integer"),
        ({"split.train": [0.5, 0.6]}, {}, "changes what is measured"),
        ({"cluster.workers": [1, 2]}, {}, "where trials run"),
        ({"data.max_tokens": {"low": 8, "high": 99}}, {}, "give a list"),
        ({"train.lr": {"low": 0.1, "high": 0.2}}, {}, "a grid has at most"),
        (None, {"eval.enabled": False}, "selects by validation"),
        (None, {"tune.every_steps": 9, "train.max_steps": 8}, "never validate"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(small_dataset, tmp_path, space, changes, message):
    with pytest.raises(ConfigError, match=message):
        StudyPlan(study_config(small_dataset, tmp_path / "study", changes, space))
    assert not list(tmp_path.iterdir())


def test_text_is_encoded_ahead_once_for_each_searched_encoding(tmp_path):
    write_text_dataset(tmp_path / "data", ["a", "b"])
    space = {"data.pooling": ["mean", "cls"], "model.dim": [8, 16]}
    plan = StudyPlan(study_config(tmp_path / "data", tmp_path / "study", space=space))
    ahead = [config.data for config in plan.encodings()]
    assert [data.pooling for data in ahead] == ["mean", "cls"]
    assert all(plan.trial(point, 0).data in ahead for point in plan.space.random_points(8))


def test_a_folder_with_somebodys_files_is_refused(small_dataset, tmp_path):
    (tmp_path / "trials").mkdir()
    with pytest.raises(RunError, match="is not a study, but holds trials"):
        StudyPlan(study_config(small_dataset, tmp_path))
