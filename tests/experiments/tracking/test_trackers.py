"""The real libraries, on a local store and offline."""

import json
import struct
import sys
import threading
from contextlib import nullcontext

import pytest

from dytag_dist.api.training import train
from dytag_dist.api.tuning import tune
from dytag_dist.config import load_config, with_changes
from dytag_dist.config.log import SUBMITTED
from dytag_dist.errors import ConfigError
from dytag_dist.experiments.tracking import following, tracked_run, tracked_study, trackers
from dytag_dist.experiments.tuning.folder import StudyFolder
from dytag_dist.runs.run_folder import RunFolder
from tests.support.runs import tiny_config
from tests.support.studies import SerialPool, study_config


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings |= {
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    settings |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def mlflow(local_only, tmp_path):
    """A client, and the settings that log to its store."""
    uri = (tmp_path / "mlruns").as_uri()
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    return client, {"log": {"tracker": "mlflow", "uri": uri, "project": "graphs"}}


def runs_of(client):
    found = client.search_runs([client.get_experiment_by_name("graphs").experiment_id])
    by_name = {run.info.run_name: run for run in found}
    assert len(by_name) == len(found)
    return by_name


def history(client, run, name):
    return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))


def test_a_resumed_run_is_one_mlflow_run_with_each_step_once(mlflow, small_dataset, tmp_path):
    client, log = mlflow
    config = tiny_config(small_dataset, tmp_path / "mine", changes=log | {"train.epochs": 1})
    train(config)
    metrics, folder = train(with_changes(config, {"train.epochs": 2})), RunFolder(config.run.dir)

    run = runs_of(client)["mine"]
    assert (run.info.status, run.data.params["model.dim"]) == ("FINISHED", "8")
    assert history(client, run, "train/loss") == [(entry["step"], entry["loss"]) for entry in folder.steps()]
    validations = [(entry["step"], entry["value"]) for entry in folder.validations()]
    assert history(client, run, "validation/transductive/ap") == validations
    assert run.data.metrics["final/test/transductive/auc"] == metrics["test"]["transductive"]["auc"]


def test_each_trial_and_the_winner_reach_mlflow_once(mlflow, small_dataset, tmp_path, monkeypatch):
    client, log = mlflow
    SerialPool(monkeypatch)
    config = study_config(small_dataset, tmp_path / "s", log, {"train.lr": [1e30, 0.01]})
    assert tune(config) == tune(config)

    runs = runs_of(client)
    assert runs.keys() == {"s/trial-0", "s/trial-1", "s/best"}
    for trial in StudyFolder(config.run.dir).trials():
        run = runs[f"s/trial-{trial.number}"]
        assert run.info.status == {"complete": "FINISHED", "failed": "FAILED"}[trial.state]
        assert float(run.data.params["train.lr"]) == trial.params["train.lr"]
        assert history(client, run, "trial/validation") == list(enumerate(trial.curve, 1))


def test_an_outage_ends_no_run_and_the_metrics_follow(mlflow, small_dataset, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise ConnectionError("no answer from https://me:hunter2@127.0.0.1/")

    client, log = mlflow
    config = tiny_config(small_dataset, tmp_path / "mine", changes=log)
    with monkeypatch.context() as patch:
        patch.setattr(trackers.MLflow, "send", refuse)
        metrics = train(config)
    assert caplog.text.count("metrics are not reaching mlflow") == 1
    assert "hunter2" not in caplog.text
    assert train(config) == metrics
    assert len(history(client, runs_of(client)["mine"], "train/loss")) == metrics["steps"]


def test_a_missing_or_hanging_tracker_ends_no_run(small_dataset, tmp_path, monkeypatch, caplog):
    config = tiny_config(small_dataset, tmp_path / "run", changes={"log.tracker": "wandb", "train.epochs": 1})
    monkeypatch.setitem(sys.modules, "wandb", None)
    metrics = train(config)
    assert "install dytag-dist[wandb]" in caplog.text

    answer = threading.Event()
    monkeypatch.setattr(following._RunFollower, "update", lambda *_: answer.wait(600))
    monkeypatch.setattr(following, "LAST_UPDATE_TIMEOUT_S", 0.1)
    assert train(config) == metrics
    answer.set()
    assert "has not taken the last metrics" in caplog.text


def wandb_records(file):
    """LevelDB's log format: blocks of 32 KiB, holding parts of records behind 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_weights_and_biases_gets_every_step(small_dataset, tmp_path):
    wandb = pytest.importorskip("wandb")
    config = tiny_config(small_dataset, tmp_path / "mine", changes={"log.tracker": "wandb"})
    try:
        train(config)
    finally:
        wandb.teardown()

    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert {(each.run.project, each.run.display_name) for each in records if each.HasField("run")} == {
        ("dytag", "mine")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
    ]
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == [(entry["step"], entry["loss"]) for entry in RunFolder(config.run.dir).steps()]
    assert sum("validation/transductive/ap" in row for row in rows) == 2


def test_a_password_in_the_address_is_refused_and_not_repeated():
    with pytest.raises(ConfigError, match=r"log\.uri: holds credentials") as refusal:
        load_config(None, ["log.uri=postgresql://me:hunter2@127.0.0.1/mlflow"])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("tracker", "uri", "environment", "is_lost"),
    [
        ("mlflow", None, {}, True),
        ("mlflow", "file:./mlruns", {}, True),
        ("mlflow", "sqlite:///mlflow.db", {}, True),
        ("mlflow", None, {"MLFLOW_TRACKING_URI": "mlruns"}, True),
        ("mlflow", None, {"MLFLOW_TRACKING_URI": "http://127.0.0.1:5000"}, False),
        ("mlflow", "sqlite:////shared/mlflow.db", {}, False),
        ("mlflow", "/shared/mlruns", {}, False),
        ("mlflow", "databricks", {}, False),
        ("wandb", None, {"WANDB_DIR": ""}, True),
        ("wandb", None, {"WANDB_DIR": "/shared"}, False),
        ("wandb", None, {"WANDB_DIR": "", "WANDB_MODE": "online"}, False),
    ],
)
def test_a_submitted_job_refuses_a_store_in_its_scratch_folder(
    tracker, uri, environment, is_lost, tmp_path, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    config = with_changes(load_config(), {"log.tracker": tracker, "log.uri": uri})
    # Neither context is entered, so no tracker is opened.
    for tracked, folder in [(tracked_run, RunFolder(tmp_path)), (tracked_study, StudyFolder(tmp_path))]:
        monkeypatch.delenv(SUBMITTED, raising=False)
        tracked(config, folder)
        monkeypatch.setenv(SUBMITTED, "1")
        with pytest.raises(ConfigError, match="scratch folder and be lost") if is_lost else nullcontext():
            tracked(config, folder)
