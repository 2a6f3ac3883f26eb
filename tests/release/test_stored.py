"""What release 0.1.0 stored opens whole, and its original commands go on from it."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import dytag_dist as dytag
from dytag_dist.cli import main
from tests.release import commands
from tests.support.runs import assert_same_figures, figures
from tests.support.studies import SerialPool

RUNS = commands.finished_runs()
QUERIES = commands.events(0, 240).tail(20)


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    with tarfile.open(commands.HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    commands.relocate(tmp_path, commands.ROOT, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_stored_figures(metrics, stored):
    """Later releases add slices and measures."""
    found, expected = figures(metrics), figures(stored)
    assert_same_figures({key: found[key] for key in expected}, expected)


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_figures_and_scores_and_stays_finished(name, expected):
    before, run = files("."), dytag.load_run(name)
    assert_stored_figures(run.evaluate(), run.metrics)
    np.testing.assert_allclose(commands.scores(name, QUERIES), expected["scores"][name], atol=1e-5)
    assert dytag.train(RUNS[name]).metrics == run.metrics
    assert files(".") == before


@pytest.mark.parametrize("name", ["pair", "nodes", "e5"])
def test_a_run_trains_further_with_its_own_vectors(name):
    vectors, steps = files("events"), dytag.load_run(name).metrics["steps"]
    for epochs in (3, 4):
        metrics = dytag.train(RUNS[name], {"train.epochs": epochs, "train.patience": 9}).metrics
    assert metrics["steps"] == 2 * steps
    assert files("events") == vectors


def test_a_half_finished_run_ends_as_the_unbroken_one_did(expected):
    metrics = dytag.train(commands.half_finished_run()).metrics
    assert metrics["resumed_from_step"] % metrics["epoch_steps"]
    assert metrics["steps"] == expected["unbroken"]["steps"]
    assert_stored_figures(metrics, expected["unbroken"])


def test_an_append_keeps_past_scores_and_the_stored_vectors(expected):
    encodings, later = sorted(Path("events/encodings").iterdir()), commands.events(240, 30)
    commands.import_events(later, "events", append=True)
    assert dytag.dataset_info("events")["events"] == 270
    for name in ("pair", "e5"):
        found = commands.scores(name, QUERIES)
        np.testing.assert_allclose(found, expected["scores"][name], atol=1e-5)
        assert np.isfinite(commands.scores(name, later)).all()
    dytag.train({"train.init_from": "e5", "run.dir": "tuned", "train.max_steps": 1})
    assert sorted(Path("events/encodings").iterdir()) == encodings


def test_a_study_gives_its_winner_and_takes_more_trials(monkeypatch):
    stored, pool = json.loads(Path("study/result.json").read_text()), SerialPool(monkeypatch)
    assert dytag.tune(commands.study()) == {"study": str(Path("study").absolute()), **stored}
    assert not pool.validations
    assert dytag.tune(commands.study(), {"tune.trials": 3})["value"] >= stored["value"]
    assert {trial for trial, _ in pool.validations} == {2}


def test_a_comparison_keeps_its_cells_and_takes_more_seeds():
    stored, runs = json.loads(Path("comparison/comparison.json").read_text()), files("comparison/runs")
    cells = dytag.compare(commands.comparison(), {"compare.seeds": 2}).cells
    assert [cell.figures for cell in cells[:2]] == [cell["figures"] for cell in stored["cells"]]
    assert [cell.seed for cell in cells if cell.figures] == [0, 0, 1, 1]
    assert runs.items() <= files("comparison/runs").items()


@pytest.mark.parametrize("name", ["pair", "half", "study", "comparison"])
def test_status_and_report_read_every_kind(name, capsys):
    assert main(["status", name]) == 0
    assert ("stopped" if name == "half" else "finished") in capsys.readouterr().out
    assert "<img" in Path(dytag.report(name)).read_text()
