"""Whole studies of real trials, without Ray."""

import csv
import json

import optuna
import pytest

from dytag_dist.api.status import status
from dytag_dist.api.training import train
from dytag_dist.api.tuning import tune
from dytag_dist.cli import main
from dytag_dist.config import load_config, with_changes
from dytag_dist.distributed.control import Control
from dytag_dist.errors import RunError, StorageError
from dytag_dist.experiments.tuning.folder import StudyFolder, Trial
from dytag_dist.experiments.tuning.plan import StudyPlan
from dytag_dist.experiments.tuning.study import Study
from dytag_dist.runs.lease import lease
from dytag_dist.runs.run_folder import RunFolder
from tests.support.runs import figures
from tests.support.streams import random_events, write_stream
from tests.support.studies import RATES, Killed, SerialPool, study_config


@pytest.fixture
def pool(monkeypatch):
    return SerialPool(monkeypatch)


@pytest.fixture(scope="module")
def unbroken(small_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        pool = SerialPool(patch)
        result = tune(study_config(small_dataset, folder))
    return folder, result, pool.validations


def outcomes(folder):
    return [(trial.state, trial.params, trial.curve) for trial in StudyFolder(str(folder)).trials()]


def test_optuna_opens_the_study_and_agrees_with_the_table(unbroken):
    folder, result, _ = unbroken
    backend = optuna.storages.journal.JournalFileBackend(str(folder / "optuna.journal"))
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))
    assert (study.best_params, study.best_value) == (result["params"], result["value"])
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    assert [(row["state"].upper(), float(row["train.lr"]), float(row["value"])) for row in rows] == [
        (trial.state.name, trial.params["train.lr"], max(trial.intermediate_values.values()))
        for trial in study.trials
    ]
    assert sorted(float(row["train.lr"]) for row in rows) == RATES


def test_only_the_winner_keeps_its_state_and_has_test_figures(unbroken, tmp_path):
    folder, result, _ = unbroken
    assert {path.relative_to(folder).parts[0] for path in folder.rglob("*.safetensors")} == {"best"}
    assert list(folder.rglob("metrics.json")) == [folder / "best/metrics.json"]
    again = train(load_config(str(folder / "best.yaml"), [f"run.dir={tmp_path}"]))
    assert figures(again) == figures(result["metrics"])
    assert result["metrics"]["resumed_from_step"] == again["steps"]  # its trial was not trained twice


def test_a_winner_is_trained_in_full_after_short_trials(pool, small_dataset, tmp_path):
    changes = {"tune": {"trials": 2, "max_steps": 4, "every_steps": 2, "max_events": 10, "prune": False}}
    result = tune(study_config(small_dataset, tmp_path, changes))
    assert pool.validations == [(0, 2), (0, 4), (1, 2), (1, 4)]
    assert (result["metrics"]["steps"], result["metrics"]["resumed_from_step"]) == (12, None)
    assert RunFolder(str(tmp_path / "best")).validations()[0]["metrics"]["transductive"]["events"] > 10


@pytest.mark.parametrize("dies_at", [3, 6])
def test_a_killed_study_ends_as_an_unbroken_one(pool, unbroken, small_dataset, tmp_path, dies_at):
    folder, result, validations = unbroken
    pool.dies_at, config = dies_at, study_config(small_dataset, tmp_path)
    with pytest.raises(Killed):
        tune(config)
    assert status(str(tmp_path))["state"] == "stopped"
    assert figures(tune(config)["metrics"]) == figures(result["metrics"])
    assert outcomes(tmp_path) == outcomes(folder)
    assert list(dict.fromkeys(pool.validations)) == validations
    # The kill may also lose the checkpoint that was still being written, and then the one before validates.
    assert len(pool.validations) <= len(validations) + 2


def test_a_finished_study_does_nothing_and_refuses_other_settings_or_data(
    pool, unbroken, small_dataset, tmp_path
):
    folder, result, _ = unbroken
    config = study_config(small_dataset, folder)
    assert tune(config) == tune(load_config(str(folder / "config.yaml"))) == result
    other_data = write_stream(tmp_path / "other", *random_events(seed=5))
    for changes in ({"train.seed": 1}, {"tune.space.train.lr": [0.5]}, {"data.path": str(other_data)}):
        with pytest.raises(RunError, match="holds a study with other settings"):
            tune(with_changes(config, changes))
    with pytest.raises(RunError, match="is not a run"):
        train(config)
    with pytest.raises(RunError, match=r"is a study; its winner's run is .*best"):
        RunFolder(str(folder)).config()
    assert not pool.validations


def test_more_trials_extend_a_study_on_s3_and_the_earlier_winner_is_kept(pool, small_dataset, s3):
    config = study_config(small_dataset, s3, {"train.max_steps": 1}, {"train.seed": [0, 1]})
    pool.adjust = lambda trial, value: value + trial
    first, second = (tune(with_changes(config, {"tune.trials": count})) for count in (1, 2))
    assert (first["trial"], second["trial"], pool.validations) == (0, 1, [(0, 1), (1, 1)])
    assert status(f"{s3}/best")["metrics"] == second["metrics"] != first["metrics"]
    assert status(f"{s3}/earlier/0")["metrics"] == first["metrics"]


def test_failed_trials_are_marked_and_the_study_goes_on(pool, small_dataset, tmp_path):
    space = {"model.dim": [8, 9], "train.lr": [1e30, 0.01]}
    assert tune(study_config(small_dataset, tmp_path, space=space))["params"] == {
        "model.dim": 8,
        "train.lr": 0.01,
    }
    notes = sorted(trial.note for trial in StudyFolder(str(tmp_path)).trials() if trial.state == "failed")
    assert ["multiple" in note for note in notes] == [True, True, False]
    assert "not finite" in notes[2]


def test_a_study_whose_trials_all_failed_says_why_and_may_be_replaced(pool, small_dataset, tmp_path):
    with pytest.raises(RunError, match=r"every trial failed.*not finite"):
        tune(study_config(small_dataset, tmp_path, space={"train.lr": [1e30]}))
    assert tune(study_config(small_dataset, tmp_path, space={"train.lr": [0.01]}))["trial"] == 0


def test_a_stores_failure_stops_the_study_without_failing_the_trial(pool, small_dataset, tmp_path):
    def fail():
        raise StorageError("the disk is full")

    pool.on_validation = fail
    with pytest.raises(StorageError, match="the disk is full"):
        tune(study_config(small_dataset, tmp_path))
    assert [state for state, *_ in outcomes(tmp_path)] == ["unfinished"]


def test_at_the_time_limit_the_best_so_far_wins(pool, small_dataset, tmp_path):
    def pass_half_an_hour():
        pool.study._spent += 1800

    pool.on_validation, config = (
        pass_half_an_hour,
        study_config(small_dataset, tmp_path, {"tune.minutes": 60}),
    )
    result = tune(config)
    assert tune(config) == result
    [trial] = StudyFolder(str(tmp_path)).trials()
    assert (trial.state, trial.steps, trial.note) == ("complete", 6, "cut short by tune.minutes")
    assert result["metrics"]["steps"] == 12


def test_the_table_holds_no_formula(tmp_path):
    trial = Trial(0, "failed", {"a": "=cmd()", "b": -1}, [], note='\t@x,"y"\n+z')
    StudyFolder(str(tmp_path)).write_table([trial], ["a", "b"])
    with (tmp_path / "trials.csv").open(newline="") as file:
        [row] = csv.DictReader(file)
    assert (row["a"], row["b"], row["note"]) == ("'=cmd()", "-1", "'" + trial.note)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "study.json").write_text('{"format_version": 3}')
    (tmp_path / "config.yaml").touch()
    with pytest.raises(RunError, match="newer"):
        status(str(tmp_path))


def test_status_shows_a_running_and_a_finished_study(pool, unbroken, small_dataset, tmp_path, capsys):
    folder, result, _ = unbroken
    pool.dies_at, pool.on_validation = 3, lambda: main(["status", str(tmp_path)])
    with pytest.raises(Killed):
        tune(study_config(small_dataset, tmp_path))
    assert capsys.readouterr().out.count("running\n1 of 6 trials: 1 unfinished") == 2

    assert main(["status", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["best_trial"]) == ("finished", result["trial"])
    assert found["winner"]["metrics"] == result["metrics"]
    main(["status", str(folder)])
    assert f"{result['value']:.4f}" in capsys.readouterr().out


def test_the_defaults_come_first_and_are_never_pruned(small_dataset, tmp_path):
    plan = StudyPlan(study_config(small_dataset, tmp_path, {"tune": {"sampler": "tpe", "trials": 5}}))
    with lease(plan.folder.location) as held:
        study = Study(plan, held, Control())
        numbers = [study.next_job()[0] for _ in range(5)]
        assert study.trials()[0].params == {"train.lr": 1e-3}
        validation = {"kind": "validation", "step": 1, "epoch": 1}
        goes_on = [study.heard(number, validation | {"value": number / 10}) for number in reversed(numbers)]
    assert goes_on == [True, False, False, False, True]
