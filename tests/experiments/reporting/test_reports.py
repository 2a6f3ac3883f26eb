import base64
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from dytag_dist.api.reporting import report
from dytag_dist.api.tuning import tune
from dytag_dist.cli import main
from dytag_dist.config.tune import TuneConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import RunError
from dytag_dist.experiments.comparing.results import ComparisonFolder, Row
from dytag_dist.experiments.reporting.inspection import inspect_model
from dytag_dist.experiments.reporting.model_charts import density
from dytag_dist.experiments.reporting.run_page import penalty_means
from dytag_dist.experiments.reporting.study_page import importances
from dytag_dist.experiments.tuning.folder import Trial
from dytag_dist.runs.checkpoints import best_checkpoint
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.storage import Location
from tests.support.comparisons import METRIC, made_up
from tests.support.runs import open_workspace, tiny_config, train
from tests.support.studies import SerialPool, study_config

ODD_NAME = "_<script>a</script> $\\x{$ 模型"


class Page(HTMLParser):
    """A page's text, and each figure's. It may refer to nothing outside itself."""

    def __init__(self, url):
        super().__init__()
        self.text, self.figures = "", {}
        self.feed(Location(url).read_bytes().decode())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag not in ("script", "link") and "href" not in attributes
        if tag == "figure":
            self.name = attributes["id"]
        if "src" in attributes:
            svg = base64.b64decode(
                attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True
            )
            self.figures[self.name] = list(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(small_dataset, tmp_path_factory):
    configs = {}
    for model in ("moment", "mpfa", "jodie"):
        configs[model] = tiny_config(
            small_dataset, tmp_path_factory.mktemp(model), model, {"train.batch_size": 64}
        )
        train(configs[model])
    return configs


def inspected(config):
    run = RunFolder(config.run.dir)
    return inspect_model(config, best_checkpoint(run), Control())


def test_a_runs_page_has_its_figures_its_alignment_and_its_modalities(runs):
    folder = Path(runs["moment"].run.dir)
    page = Page(report(str(folder)))
    assert f"{RunFolder(str(folder)).metrics()['test']['transductive']['auc']:.4f}" in page.text
    assert page.text.count("The true destination stood") == 4
    assert {"alignment loss", "validation transductive AUC"} <= set(page.figures["penalties"])
    assert {"textual", "temporal", "structural", "Before training"} <= set(page.figures["token-densities"])
    assert {path.stem for path in folder.glob("figures/*.svg")} == page.figures.keys()


def test_attention_maps_go_to_any_url(runs, s3):
    page = Page(report(runs["mpfa"].run.dir, f"{s3}/out"))
    assert list(page.figures) == ["learning-curves", "attention-evolving", "attention-raw"]
    assert (Location(s3) / "out/figures").names() == sorted(f"{name}.svg" for name in page.figures)


def test_attention_covers_just_the_earlier_events_of_each_end(runs):
    found, workspace = inspected(runs["mpfa"]), open_workspace(runs["mpfa"])
    src, dst, time = workspace.graph.src, workspace.graph.dst, workspace.graph.time
    ends = [(node, time[n]) for n in workspace.splits.periods["validation"] for node in (src[n], dst[n])]
    lengths = [min(4, (((src == node) | (dst == node)) & (time < when)).sum()) for node, when in ends]
    for weights in found.attention.values():
        assert sorted((weights > 0).sum(1)) == sorted(lengths)
        assert weights.sum() == pytest.approx(np.count_nonzero(lengths))


def test_tokens_are_those_before_and_after_training_and_other_models_show_none(runs):
    found = inspected(runs["moment"])
    assert all(not np.allclose(found.tokens_before[name], after) for name, after in found.tokens.items())
    assert found.tokens and inspected(runs["jodie"]) is None


def test_an_unfinished_run_without_its_dataset_still_gets_a_page(runs, small_dataset, tmp_path, capsys):
    folder = shutil.copytree(runs["jodie"].run.dir, tmp_path / "run")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace(small_dataset, str(tmp_path / "gone")))
    for name in ("metrics.json", "validations.jsonl"):
        (folder / name).unlink()
    assert main(["report", str(folder), "--format", "pdf"]) == 0
    page = Page(capsys.readouterr().out.strip())
    assert re.search("has not finished.*could not be run", page.text, re.DOTALL)
    assert (folder / "figures/learning-curves.pdf").read_bytes().startswith(b"%PDF")
    assert "could not be run" not in Page(report(str(folder), changes={"data.path": small_dataset})).text


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(RunError, match="no run, study or comparison"):
        report(str(tmp_path))


def test_a_comparisons_names_stay_text(tmp_path):
    results = made_up({"a": {ODD_NAME: [0.5, 0.6]}, ODD_NAME: {ODD_NAME: [0.7, None]}})
    for cell in results.cells[:3]:
        cell.curve, cell.selected_by, cell.seconds_per_epoch = [[1, 0.4], [2, 0.5]], METRIC, 2.0
    results.cells[3].error = "<script>"
    ComparisonFolder(str(tmp_path)).write(results)
    page = Page(report(str(tmp_path)))
    assert ODD_NAME in page.text and "3 of 4 runs have finished." in page.text
    assert [texts.count(ODD_NAME) for texts in page.figures.values()] == [2, 2, 2]  # a title and a row


def test_each_swept_key_gets_a_chart(tmp_path):
    points = [("model.alpha", 0.1), ("model.alpha", 0.3), ("model.window", None), ("model.window", 50)]
    ComparisonFolder(str(tmp_path)).write(made_up({Row("a", *point): {"x": [0.5, 0.6]} for point in points}))
    figures = Page(report(str(tmp_path))).figures
    assert {"0.1", "0.3"} <= set(figures["sweep-model-alpha-transductive-ap"])
    assert {"None", "50"} <= set(figures["sweep-model-window-transductive-ap"])


def test_a_studys_page_shows_its_winner_history_and_importance(small_dataset, tmp_path, monkeypatch):
    SerialPool(monkeypatch).adjust = lambda trial, value: value + trial / 1e6  # no two alike
    changes = {
        "model.name": "moment",
        "train.epochs": 1,
        "tune": {"sampler": "random", "trials": 8, "every_steps": 3},
    }
    space = {"train.lr": {"low": 1e-4, "high": 0.1, "log": True}, "model.temporal": [True, False]}
    result = tune(study_config(small_dataset, tmp_path, changes, space))
    page = Page(report(str(tmp_path)))
    assert f"Trial {result['trial']} won" in page.text and "history" in page.figures
    assert all(space.keys() <= set(page.figures[name]) for name in ("importance", "settings"))


def test_importance_finds_the_setting_that_matters():
    settings = TuneConfig(space={name: {"low": 0.0, "high": 1.0} for name in ("idle", "decisive")})
    points = np.random.default_rng(0).random((40, 2)).tolist()
    trials = [Trial(n, "pruned", {"idle": a, "decisive": b}, [b]) for n, (a, b) in enumerate(points)]
    assert importances(settings, trials)["decisive"] > 0.8


def test_penalties_are_averaged_since_the_last_validation():
    steps = [{"step": n, "term": float(n)} for n in range(1, 8)]
    assert penalty_means(steps, [{"step": 2}, {"step": 5}], ["term"])["term"].tolist() == [1.5, 4.0]


def test_a_density_is_that_of_its_values():
    x, y = density(np.random.default_rng(0).normal(size=(1000, 100)), -4, 4)
    assert y == pytest.approx(stats.norm.pdf(x), abs=0.015)
