import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.numpy

from dytag_dist.api.training import train as train_command
from dytag_dist.distributed.control import Control
from dytag_dist.errors import Preempted, RunError
from dytag_dist.runs import logs
from dytag_dist.runs.checkpoints import Checkpoints
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.runs.saving import CheckpointWriter
from tests.support.runs import figures, step_values, tiny_config, train, train_until_stopped
from tests.support.streams import random_events, write_stream

OFTEN = {"train.checkpoint_steps": 2}


def checkpoints(config):
    return Checkpoints(RunFolder(config.run.dir).checkpoints)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(params=["stopped", "finished"])
def begun(request, tmp_path):
    """A dataset of its own, and a run on it."""
    dataset = write_stream(tmp_path / "data", *random_events())
    config = tiny_config(dataset, tmp_path / "run", "mpfa", {"train.epochs": 1})
    train(config) if request.param == "finished" else train_until_stopped(config, 3)
    return config


def assert_refused(config, message):
    before = contents(config.run.dir)
    with pytest.raises(RunError, match=message):
        train_command(config)
    assert contents(config.run.dir) == before


def test_other_settings_are_refused_by_name(begun):
    for model, changes, message in (
        ("mpfa", {"train.batch_size": 8}, r"train\.batch_size was 16, now 8"),
        ("mpfa", {"model.dim": 4, "train.seed": 1}, r"model\.dim was 8, now 4, train\.seed was 0, now 1"),
        ("tgn", {}, r"\(model\.name was mpfa, now tgn\)"),
    ):
        assert_refused(tiny_config(begun.data.path, begun.run.dir, model, changes), message)


def test_other_data_is_refused_by_name(begun, tmp_path):
    shorter = write_stream(tmp_path / "shorter", *random_events(events=200))
    config = tiny_config(shorter, begun.run.dir, "mpfa", {"train.epochs": 1})
    assert_refused(config, "shorter is not the data .*events were 240, now 200")
    shutil.rmtree(begun.data.path)
    write_stream(begun.data.path, *random_events(seed=1), nodes=30)
    assert_refused(begun, r"not the data that this run trained on \(fingerprint was")


def test_a_run_and_its_data_may_move_and_train_on(begun, tmp_path):
    data, run = (shutil.move(folder, f"{folder}-moved") for folder in (begun.data.path, begun.run.dir))
    moved, unbroken = (tiny_config(data, folder, "mpfa") for folder in (run, tmp_path / "unbroken"))
    metrics = train_command(moved)
    assert metrics["resumed_from_step"] and figures(metrics) == figures(train(unbroken))
    assert (step_values(moved) == step_values(unbroken)).all()


def test_results_are_kept_from_another_config_when_checkpoints_were_deleted(small_dataset, tmp_path):
    train(tiny_config(small_dataset, tmp_path, changes={"train.max_steps": 1}))
    shutil.rmtree(tmp_path / "checkpoints")
    assert_refused(tiny_config(small_dataset, tmp_path, changes={"train.seed": 1}), "other settings")


def test_a_run_with_no_whole_checkpoint_among_several_is_not_started_over(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "mpfa", OFTEN)
    train_until_stopped(config, 6)
    shutil.move(tmp_path / "checkpoints" / "records", tmp_path / "aside")
    assert_refused(config, "no checkpoint is whole .*records/step-.* is missing or damaged")
    shutil.move(tmp_path / "aside", tmp_path / "checkpoints" / "records")
    assert train_command(config)["resumed_from_step"] == 8


def test_one_flipped_bit_is_noticed_by_every_worker(gloo, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "mpfa", OFTEN | {"train.max_steps": 9})
    train_until_stopped(config, 6)
    file = tmp_path / "checkpoints" / "step-000000008" / "optimizer.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert [metrics["resumed_from_step"] for metrics in gloo.run(2, train, config)] == [6, 6]


def test_a_newer_format_is_refused(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path)
    train_until_stopped(config, 0)
    (manifest,) = tmp_path.glob("checkpoints/*/checkpoint.json")
    manifest.write_text(json.dumps({"format_version": 2}))
    assert_refused(config, "newer dytag-dist")


@pytest.mark.parametrize("keep", [1, 3])
def test_pruning_leaves_the_newest_and_the_best(keep, small_dataset, tmp_path):
    changes = {"train.keep_checkpoints": keep, "eval.every_steps": 2, "train.patience": 4, "train.lr": 0.1}
    config = tiny_config(small_dataset, tmp_path, "mpfa", changes | {"train.epochs": 20})
    metrics, kept = train(config), checkpoints(config)
    assert metrics["best_step"] < kept.steps()[-keep] and kept.steps()[-1] == metrics["steps"]
    assert kept.steps()[:-keep] == [metrics["best_step"]]
    used = {file["path"] for step in kept.steps() for file in kept.open(step).files}
    root = tmp_path / "checkpoints"
    assert {str(path.relative_to(root)) for path in root.rglob("*.safetensors")} == used


def test_each_record_is_written_once_whatever_the_resumes(gloo, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "mpfa", OFTEN | {"train.epochs": 1})
    records = tmp_path / "checkpoints" / "records"
    gloo.run(2, train_until_stopped, config, 3)
    early = {path: path.stat().st_mtime_ns for path in records.iterdir()}
    metrics = train(config)
    assert len(early) > 2 and {path: path.stat().st_mtime_ns for path in early} == early
    events = [event for path in records.iterdir() for event in safetensors.numpy.load_file(path)["events"]]
    assert sorted(events) == list(range(metrics["train_events"]))


def test_a_stop_during_validation_keeps_the_checkpoint_that_was_queued(small_dataset, tmp_path, monkeypatch):
    class StopInValidation(Control):
        asked = False

        def emit(self, message):
            self.asked |= message.get("stage") == "validation"

        def should_stop(self):
            return self.asked

    def held_back_write(*args):
        assert leaving.wait(300)
        write(*args)

    def leave(*args):
        threading.Timer(0.2, leaving.set).start()
        return exit_saver(*args)

    leaving, write, exit_saver = threading.Event(), logs.RunLog._write, CheckpointWriter.__exit__
    monkeypatch.setattr(logs.RunLog, "_write", held_back_write)
    monkeypatch.setattr(CheckpointWriter, "__exit__", leave)
    monkeypatch.setattr("dytag_dist.distributed.coordinator._SECONDS_BETWEEN_MESSAGES", -1)
    config = tiny_config(small_dataset, tmp_path, changes={"eval.batch_size": 4})
    with pytest.raises(Preempted):
        train(config, StopInValidation())
    assert checkpoints(config).newest().step == len(step_values(config)) > 0


def test_the_clock_also_brings_checkpoints(small_dataset, tmp_path):
    changes = {"train.checkpoint_minutes": 1e-9, "train.keep_checkpoints": 9, "train.max_steps": 7}
    config = tiny_config(small_dataset, tmp_path, changes=changes)
    train(config)
    assert checkpoints(config).steps() == [2, 4, 6, 7]


def test_tensorboard_reads_each_step_once_after_a_fallback(small_dataset, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = tiny_config(small_dataset, tmp_path, changes=OFTEN | {"train.max_steps": 9})
    train_until_stopped(config, 4)
    (tmp_path / "checkpoints" / "step-000000006" / "checkpoint.json").unlink()
    assert train(config)["resumed_from_step"] == 4
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [scalar.step for scalar in scalars] == list(range(1, 10))
    assert [scalar.value for scalar in scalars] == pytest.approx(step_values(config)[:, 0])


def test_a_start_clears_what_a_kill_left_but_not_a_write_under_way(small_dataset, tmp_path):
    folders = (tmp_path, tmp_path, tmp_path / "checkpoints" / "records")
    old, fresh, record = (folder / f".{n:032x}.partial" for n, folder in enumerate(folders))
    record.parent.mkdir(parents=True)
    for file in (old, fresh, record):
        file.touch()
    os.utime(old, (0, 0))
    RunFolder(str(tmp_path)).begin(tiny_config(small_dataset, tmp_path / "elsewhere"), "fingerprint")
    assert list(tmp_path.rglob("*.partial")) == [fresh]
