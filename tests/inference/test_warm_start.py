import shutil

import numpy as np
import pytest
import torch

import dytag_dist as dytag
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.loading import load_graph, open_data
from dytag_dist.errors import ConfigError, RunError
from dytag_dist.runs.checkpoints import Checkpoints
from dytag_dist.runs.run_folder import RunFolder
from tests.support.inference import best_weights, events_frame, import_events, short_run

BARELY = {"train.max_steps": 1, "train.lr": 1e-9, "train.seed": 5, "eval.enabled": False}


def time_scale(run):
    scale = Checkpoints(RunFolder(run.path).checkpoints).newest().shape.time
    return scale.unit, scale.span


def test_a_run_starts_from_anothers_weights_and_time_scale_and_then_stands_alone(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "dataset")
    first = short_run(copy, tmp_path / "first", "tgn", {"task.name": "edge_classification"})
    later = events_frame(120, nodes=30, seed=1, since=5000).replace({"kind": {"odd": "third"}})
    dytag.import_dataset(later, copy, append=True)
    assert set(first.predict(later)["label"]) <= {"even", "odd"}
    settings = {**BARELY, "train.init_from": first.path, "run.dir": str(tmp_path / "second")}
    second = dytag.train(settings)
    assert second.config.model == first.config.model and second.config.data.version == 2
    assert time_scale(second) == time_scale(first)
    then, now = (
        load_graph(open_data(run.config.data), MachineCache(run.config.cache)) for run in (first, second)
    )
    for old, new in ((then.event_features, now.event_features), (then.node_features, now.node_features)):
        np.testing.assert_array_equal(new.vectors[: len(old.vectors)], old.vectors)  # scaled alike
    weights = best_weights(second)
    assert len(weights["decoder.output.bias"]) == 3
    for name, value in best_weights(first).items():
        torch.testing.assert_close(weights[name][: len(value)], value)
    shutil.rmtree(first.path)
    resumed = dytag.train(settings, {"train.max_steps": 2})
    assert resumed.metrics["resumed_from_step"] == 1 and resumed.evaluate()["test"]


def test_a_run_is_not_measured_on_what_its_origin_trained_on(dataset, tmp_path):
    late = {"split.train": 0.8, "split.validation": 0.9}
    first = short_run(dataset, tmp_path / "first", "jodie", late)
    settings = {"train.init_from": first.path, "train.max_steps": 1, "run.dir": str(tmp_path / "second")}
    with pytest.raises(ConfigError, match=r"split\.train=0\.7 would now measure on; set it to 0\.8 or"):
        dytag.train(settings)
    assert "test" in dytag.train(settings, late).metrics
    other = import_events(events_frame(seed=1), tmp_path / "other")
    assert "test" in dytag.train(settings, {"data.path": other, "run.dir": str(tmp_path / "third")}).metrics


def test_weights_that_do_not_fit_are_refused(run_of, tmp_path):
    settings = {**BARELY, "train.init_from": run_of("tgn").path, "run.dir": str(tmp_path)}
    with pytest.raises(ConfigError, match=r"model\.name=tgn"):
        dytag.train(settings, {"model.name": "jodie"})
    with pytest.raises(RunError, match="do not fit"):
        dytag.train(settings, {"model.dim": 16})
