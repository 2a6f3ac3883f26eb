import itertools

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.config import load_config, to_yaml
from dytag_dist.config.tune import Range, TuneConfig
from dytag_dist.errors import ConfigError
from dytag_dist.experiments.tuning.space import Space


def search(settings, count, objective=lambda point: 0.0):
    space, trials = Space(settings), []
    while len(trials) < count and (point := space.next_point(trials)):
        value = objective(point)
        state = optuna.trial.TrialState.FAIL if value is None else optuna.trial.TrialState.COMPLETE
        trials.append(
            optuna.create_trial(state=state, params=point, distributions=space.distributions, value=value)
        )
    return [trial.params for trial in trials]


def test_a_space_reads_the_same_from_a_file_from_words_and_from_its_own_yaml(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "tune:\n  space:\n    model.dim: [8, 16]\n    model: {alpha: [1]}\n"
        "    train: {lr: {low: 1e-4, high: 1, log: true}}\n"
    )
    from_file = load_config(str(tmp_path / "a.yaml"), ["tune.space.model.alpha=null"])
    words = ["tune.space.model.dim=[8,16,8]", "tune.space.train.lr={low: 1e-4, high: 1, log: true}"]
    (tmp_path / "b.yaml").write_text(to_yaml(from_file))
    for config in (from_file, load_config(None, words), load_config(str(tmp_path / "b.yaml"))):
        assert config.tune.dimensions == {"model.dim": [8, 16], "train.lr": Range(low=1e-4, high=1, log=True)}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("8", "give a list"),
        ("[]", "give a list"),
        ("[[1]]", "give a list"),
        ("{low: 2, high: 1}", "low must be below high"),
        ("{low: 0, high: 1, log: true}", "starts above 0"),
        ("{low: 1}", "high"),
        ("{low: 1, high: 2, stepp: 1}", "did you mean"),
    ],
)
def test_a_bad_dimension_is_named(value, message):
    with pytest.raises(ConfigError, match=rf"tune\.space\.model\.dim.*{message}"):
        load_config(None, [f"tune.space.model.dim={value}"])


@given(st.sampled_from(["tpe", "random", "grid"]), st.integers(0, 99), st.integers(1, 3))
def test_a_finite_space_is_covered_with_no_point_twice(sampler, seed, step):
    space = {"a": {"low": 0.1, "high": 0.5, "step": 0.2}, "b": {"low": 1, "high": 3, "step": step}}
    points = search(TuneConfig(space=space, sampler=sampler, seed=seed), 99)
    expected = itertools.product([0.1, 0.3, 0.5], range(1, 4, step))
    assert sorted((round(point["a"], 9), point["b"]) for point in points) == sorted(expected)


def test_tpe_is_seeded_nears_the_optimum_and_avoids_failures():
    def objective(point):
        return None if point["x"] > 0.6 else -abs(point["x"] - 0.3)

    settings = TuneConfig(space={"x": {"low": 0, "high": 1.0}})
    points = [point["x"] for point in search(settings, 40, objective)]
    assert points[:10] == [point["x"] for point in search(settings, 10, objective)]
    assert sum(abs(x - 0.3) for x in points[20:]) / 20 < 0.18  # chance gives 0.29
    assert sum(x > 0.6 for x in points[20:]) <= 3  # and 8
