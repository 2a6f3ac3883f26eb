"""Whole jobs on two nodes, with data and results on S3."""

import json
from pathlib import Path

import pytest
import requests
import yaml

from dytag_dist import generate
from dytag_dist.cli import main
from dytag_dist.storage import Location


@pytest.fixture
def run_job(two_nodes, s3, tmp_path, monkeypatch, capsys):
    """Submits `dytag COMMAND CONFIG SETTINGS...` on a small dataset, and returns its run folder."""
    monkeypatch.chdir(tmp_path)
    generate(f"{s3}/data", "icews1819", scale=0.002, vectors=8)
    config = {"data": {"path": f"{s3}/data"}, "train": {"max_steps": 4, "batch_size": 64}}
    Path("job.yaml").write_text(yaml.safe_dump(config))

    def run(command, *settings):
        folder = Location(s3) / command
        words = [command, "job.yaml", f"run.dir={folder}", *settings]
        status = main(["submit", "--address", two_nodes.dashboard, "--", *words])
        assert status == 0, capsys.readouterr().out
        return folder

    return run


def test_training_on_two_nodes_leaves_its_results_on_s3(run_job, two_nodes, s3_server):
    run = run_job("train", "cluster.workers=2", "cluster.placement=strict_spread", "eval.every_steps=4")

    metrics = (run / "metrics.json").read_json()
    assert metrics["workers"] == 2
    assert 0 < metrics["test"]["transductive"]["auc"] <= 1
    steps = [json.loads(line)["step"] for line in (run / "steps.jsonl").read_bytes().splitlines()]
    assert steps == [1, 2, 3, 4]
    assert all(list(cache.glob("*/*.npy")) for cache in two_nodes.caches)

    token = two_nodes.environment["RAY_AUTH_TOKEN"]
    headers = {"Authorization": f"Bearer {token}"}
    shown = requests.get(f"{two_nodes.dashboard}/api/train/v2/runs/v1", headers=headers, timeout=60).json()
    newest = max(shown["train_runs"], key=lambda found: found["start_time_ns"])
    assert (newest["name"].rpartition("-")[0], newest["status"]) == ("dytag-train_job", "FINISHED")
    reports = Path(newest["attempts"][0]["workers"][0]["log_file_path"]).read_text()
    validation = json.loads((run / "validations.jsonl").read_bytes())
    assert str({"transductive.mrr": validation["value"], "step": 4})[:-1] in reports

    record = requests.get(f"{two_nodes.dashboard}/api/jobs/", headers=headers, timeout=60)
    assert str(run) in record.text
    for secret in (token, s3_server.environment["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in record.text + (run / "config.yaml").read_bytes().decode()


def test_tuning_on_two_nodes_leaves_its_study_on_s3(run_job, two_nodes, capsys):
    one_trial_a_node = "cluster.cpus_per_worker=2"
    study = run_job("tune", one_trial_a_node, "tune.space.model.dim=[8,16]", "tune.every_steps=4")
    assert "running 2 at a time" in capsys.readouterr().out

    assert main(["status", str(study), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], [len(trial["curve"]) for trial in found["trials"]]) == ("finished", [1, 1])
    best = yaml.safe_load((study / "best.yaml").read_bytes())
    assert (
        best["model"]["dim"] == max(found["trials"], key=lambda trial: trial["value"])["params"]["model.dim"]
    )
    assert 0 < (study / "best/metrics.json").read_json()["test"]["transductive"]["auc"] <= 1
    assert len((study / "trials.csv").read_bytes().splitlines()) == 3
    assert not (study / "trials").names()
    assert all(list(cache.glob("*/*.npy")) for cache in two_nodes.caches)
