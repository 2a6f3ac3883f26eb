"""The batch and the rate of a run that names neither."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dytag_dist as dytag
from dytag_dist.config import Config, with_changes
from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import ConfigError, RunError
from dytag_dist.experiments.tuning.plan import StudyPlan
from dytag_dist.runs import default_batch as rule
from dytag_dist.runs.encoder_run import own_encoder
from dytag_dist.runs.resolving import resolve
from dytag_dist.training.schedule import learning_rate
from tests.support.studies import SerialPool

YELP = 6_990_189


def batch(events, changes):
    return rule.default_batch(with_changes(Config(), changes), events)["train.batch_size"]


def batch_and_rate(config):
    return config.train.batch_size, pytest.approx(learning_rate(config.train, 1, 1))


@pytest.mark.parametrize(
    ("events", "changes", "expected"),
    [
        (700_000, {}, 200),
        (1_500_000, {}, 1024),
        (YELP, {}, 4096),
        (100 * YELP, {"model.name": "mpfa"}, 4096),
        (YELP, {"train.start_fraction": 0.95}, 200),
        (YELP, {"train.batch_size": 200}, 200),
        (YELP, {"protocol": "published"}, 200),
        (YELP, {"model": {"name": "moment", "dim": 768}}, 512),
        (YELP, {"model": {"name": "tgn", "window": 1500}}, 1024),
        *((YELP, {"model.name": name}, 200) for name in ("tgat", "cawn", "tcl", "dygformer", "tpnet")),
    ],
)
def test_it_follows_the_training_period_and_the_model(events, changes, expected):
    assert batch(events, changes) == expected


@given(st.integers(1, 10**8), st.integers(2, 64))
def test_it_leaves_an_epoch_a_thousand_steps_on_any_workers(events, workers):
    found = batch(events, {})
    assert found == 200 or 0.7 * events / found >= 1000
    assert batch(events, {"cluster.workers": workers, "train.groups": workers}) == found


@pytest.fixture
def settings(small_dataset, tmp_path):
    model = {"name": "jodie", "dim": 8, "time_dim": 4}
    return {"data.path": str(small_dataset), "run.dir": str(tmp_path), "model": model, "train.epochs": 1}


@pytest.fixture
def make_large(monkeypatch):
    """From then on, the small dataset counts as one that gets a batch of 1,024."""
    return lambda: monkeypatch.setattr(rule, "_FEWEST_STEPS", 0.15)


GROWTH = math.sqrt(1024 / 200)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (1024, 3e-4 * GROWTH)),
        ({"train.groups": 4, "cluster.workers": 4}, (1024, 3e-4 * GROWTH)),
        ({"train.lr": 0.01}, (1024, 0.01)),
        ({"train.batch_size": 800}, (800, 3e-4)),
        ({"train.lr": 0.01, "train.lr_batch_size": 256}, (1024, 0.02)),
    ],
)
def test_only_a_default_rate_grows_with_only_a_default_batch(changes, expected, settings, make_large):
    make_large()
    config = resolve(dytag.make_config(settings, changes)).config
    assert batch_and_rate(config) == expected
    assert resolve(config).config == config


def test_a_date_that_ends_training_counts_here_and_in_a_warm_start(settings, make_large, tmp_path):
    origin = dytag.train(settings, {"run.dir": str(tmp_path / "origin")})
    make_large()
    time = Dataset.open(settings["data.path"]).read("events")["time"]
    early = dytag.make_config(settings, {"split.train_until": str(time[125]), "run.dir": str(tmp_path / "b")})
    assert resolve(early).config.train.batch_size == 512
    with pytest.raises(ConfigError, match="would now measure on"):
        dytag.train(early, {"train.init_from": origin.path})


def test_an_encoders_given_rate_is_not_scaled(settings, make_large):
    make_large()
    nodes = dytag.make_config(settings, {"task": {"name": "node_classification", "encoder_lr": 0.01}})
    assert batch_and_rate(resolve(own_encoder(resolve(nodes).config)).config) == (1024, 0.01)


@pytest.mark.parametrize("was_large", [False, True])
def test_a_stored_run_keeps_its_own(was_large, settings, make_large):
    if was_large:
        make_large()
    before = dytag.train(settings).config
    make_large()
    assert batch_and_rate(dytag.train(settings, {"train.epochs": 2}).config) == batch_and_rate(before)
    assert before.train.batch_size == (1024 if was_large else 200)
    with pytest.raises(RunError, match=r"train\.batch_size was"):
        dytag.train(settings, {"train.batch_size": 300})


@pytest.mark.parametrize("was_large", [False, True])
@pytest.mark.parametrize("space", [None, {"train.lr": [0.01, 0.02]}, {"model.name": ["jodie", "tgn"]}])
def test_a_stored_study_keeps_its_own(space, was_large, settings, make_large, monkeypatch):
    SerialPool(monkeypatch)
    if was_large:
        make_large()
    study = dytag.make_config(settings, {"tune": {"space": space, "trials": 1}})
    point = dytag.tune(study)["params"]
    before = dytag.load_run(f"{study.run.dir}/best").config
    make_large()
    assert StudyPlan(study).winner(point) == before
    dytag.tune(study, {"tune.trials": 2})


def test_a_stored_comparison_gives_its_batch_to_further_seeds(settings, make_large, tmp_path):
    dytag.compare(settings, {"compare": {"seeds": 1, "parallel": 1}})
    make_large()
    cells = dytag.compare(settings, {"compare": {"seeds": 2, "parallel": 1}}).cells
    runs = [dytag.load_run(tmp_path / cell.folder) for cell in cells]
    assert [batch_and_rate(run.config) for run in runs] == [(200, 3e-4)] * 2


def test_a_study_starts_at_the_defaults_and_takes_searched_values_as_they_are(settings, make_large):
    make_large()
    rates = {"train.lr": {"low": 1e-4, "high": 0.1}}
    for space in (None, rates):
        plan = StudyPlan(dytag.make_config(settings, {"tune.space": space}))
        assert batch_and_rate(plan.trial(plan.space.next_point([]), 0)) == (1024, 3e-4 * GROWTH)
    assert batch_and_rate(plan.trial({"train.lr": 0.05}, 1)) == (1024, 0.05)
    plan = StudyPlan(dytag.make_config(settings, {"tune.space.train.batch_size": [50, 800]}))
    assert batch_and_rate(plan.trial({"train.batch_size": 800}, 0)) == (800, 3e-4)
