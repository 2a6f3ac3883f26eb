import re

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dytag_dist.api.training import evaluate
from dytag_dist.config import Config, with_changes
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import ConfigError, DataError
from dytag_dist.runs.resolving import resolve
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.sizing import hardware
from tests.support.runs import (
    assert_same_figures,
    assert_same_steps,
    figures,
    open_workspace,
    step_values,
    tiny_config,
    train,
    train_until_stopped,
)
from tests.support.streams import random_events, write_stream


def test_training_stops_early_and_reports_the_best_weights(small_dataset, tmp_path):
    config = tiny_config(
        small_dataset, tmp_path, changes={"train": {"epochs": 50, "patience": 2, "lr": 0.03}}
    )
    metrics = train(config)
    validations = RunFolder(config.run.dir).validations()
    best = max(validations, key=lambda entry: entry["value"])
    assert len(validations) < 50
    assert best == validations[-3]
    assert (metrics["best_step"], metrics["validation"]) == (best["step"], best["metrics"])


def test_tensorboard_reads_every_step_once_after_a_resume(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path)
    train_until_stopped(config, 4)
    train(config)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    np.testing.assert_allclose(
        [event.value for event in events.Scalars("train/loss")], step_values(config)[:, 0]
    )
    assert len(events.Scalars("validation/transductive/ap")) == 2


def test_raising_the_step_limit_continues_as_if_it_had_been_higher(small_dataset, tmp_path):
    whole = tiny_config(small_dataset, tmp_path / "whole", "mpfa")
    expected = train(whole)
    assert (
        train(tiny_config(small_dataset, tmp_path / "parts", "mpfa", {"train.max_steps": 13}))["steps"] == 13
    )
    assert figures(train(tiny_config(small_dataset, tmp_path / "parts", "mpfa"))) == figures(expected)


@pytest.mark.parametrize("model", ["moment", "mpfa"])
@pytest.mark.parametrize("protocol", ["strict", "published"])
def test_evaluate_gives_the_figures_of_the_run(model, protocol, small_dataset, tmp_path):
    metrics = train(tiny_config(small_dataset, tmp_path, model, {"protocol": protocol, "model.dropout": 0.1}))
    assert figures(evaluate(str(tmp_path), {"cluster.device": "cpu"})) == figures(metrics)
    assert_same_figures(figures(evaluate(str(tmp_path), {"eval.batch_size": 5})), figures(metrics))
    with pytest.raises(ConfigError, match=r"model\.dim was 8, now 16"):
        evaluate(str(tmp_path), {"model.dim": 16})


def test_published_memory_carries_from_training_into_the_final_figures(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "tgn", {"protocol": "published", "train.epochs": 1})
    assert train(config)["validation"] == RunFolder(config.run.dir).validations()[0]["metrics"]


def test_validation_by_steps_leaves_training_as_it_is(small_dataset, tmp_path):
    plain = tiny_config(small_dataset, tmp_path / "plain", "mpfa")
    changes = {"eval": {"every_steps": 3, "max_events": 10, "test": False}, "train.patience": 99}
    often = tiny_config(small_dataset, tmp_path / "often", "mpfa", changes)
    train(plain)
    assert "test" not in train(often)
    np.testing.assert_array_equal(step_values(often), step_values(plain))
    first = RunFolder(often.run.dir).validations()[0]
    assert (first["step"], first["metrics"]["transductive"]["events"]) == (3, 10)


@pytest.mark.parametrize("model", ["moment", "mpfa", "tgn", "jodie", "dyrep"])
def test_bf16_follows_fp32(model, small_dataset, tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        changes = {"train": {"precision": precision, "epochs": 1}, "eval.enabled": False}
        train(config := tiny_config(small_dataset, tmp_path / precision, model, changes))
        losses.append(step_values(config)[:, 0])
    assert (losses[0] != losses[1]).any()
    np.testing.assert_allclose(*losses, atol=0.01)


def test_the_time_unit_changes_nothing(tmp_path):
    src, dst, seconds = random_events()
    losses = []
    for name, time in (("s", seconds), ("ns", seconds * 10**9)):
        train(
            config := tiny_config(
                write_stream(tmp_path / name, src, dst, time), tmp_path / f"run-{name}", "tgn"
            )
        )
        losses.append(step_values(config))
    np.testing.assert_array_equal(*losses)


@pytest.mark.parametrize(
    ("model", "changes", "waived"),
    [
        ("moment", {"model.dropout": 0.1}, {}),
        (
            "tgat",
            {"model.dropout": 0.1, "train.precision": "bf16"},
            {"worker-invariant": ["dropout", "bf16"]},
        ),
        ("edgebank", {"train.precision": "bf16"}, {}),
        ("gat", {}, {"causal": ["a static model"]}),
        ("ctdne", {}, {"causal": ["a static model"], "bounded": ["weights for each node"]}),
    ],
)
def test_a_run_records_its_precision_and_what_it_gave_up(model, changes, waived, small_dataset, tmp_path):
    metrics = train(tiny_config(small_dataset, tmp_path, model, changes | {"train.max_steps": 1}))
    for found in (metrics, evaluate(str(tmp_path))):
        assert (found["waived_by"], found["waived_guarantees"]) == (waived, list(waived))
        assert found["precision"] == ("bf16" if "worker-invariant" in waived else "fp32")


def test_the_default_model_trains_in_fp32_but_a_stored_run_keeps_auto(small_dataset, tmp_path):
    given = with_changes(
        Config(), {"data.path": small_dataset, "run.dir": str(tmp_path), "train.max_steps": 1}
    )
    assert resolve(given).config.train.precision == "fp32"
    train(resolve(with_changes(given, {"train.precision": "auto"})).config)
    again = resolve(given)
    assert again.config.train.precision == "auto" and again.result()


@pytest.mark.parametrize(("busy", "period"), [(slice(150, 202), "validation"), (slice(190, 238), "test")])
def test_a_timestamp_that_starves_a_period_is_named_with_a_split_that_works(busy, period, tmp_path):
    src, dst, _ = random_events()
    time = np.arange(240)
    time[busy] = busy.start
    dataset = write_stream(tmp_path / "data", src, dst, time)
    with pytest.raises(
        DataError, match=f"{period} split has only 2 of 240 .* timestamp {busy.start} "
    ) as refusal:
        train(tiny_config(dataset, tmp_path / "run"))
    advice = dict(re.findall(r"(split\.\w+)=([\d.]+)", str(refusal.value)))
    metrics = train(tiny_config(dataset, tmp_path / "run", changes=advice | {"train.max_steps": 1}))
    assert min(metrics[name]["transductive"]["events"] for name in ("validation", "test")) > 15


def test_a_metric_without_events_is_an_error(tmp_path):
    dataset = write_stream(tmp_path / "data", *random_events(nodes=4))
    with pytest.raises(DataError, match="no inductive events"):
        train(tiny_config(dataset, tmp_path / "run", changes={"eval.metric": "inductive.auc"}))


def events_by_epoch(config):
    epochs = open_workspace(config).epochs(WorkerGroup.join("cpu").rank)
    return [
        [event for batch in epochs.batches(epoch, 0) for event in batch.events.tolist()] for epoch in (0, 1)
    ]


def test_groups_share_out_each_epoch_and_move_on(gloo, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "tgn", {"train.groups": 3, "cluster.workers": 3})
    first, second = zip(*gloo.run(3, events_by_epoch, config), strict=True)
    everything = events_by_epoch(tiny_config(small_dataset, tmp_path, "tgn"))[0]
    assert [event for stretch in first for event in stretch] == everything
    assert second == (*first[1:], first[0])


def test_the_throughput_mode_resumes_and_evaluates_exactly(gloo, small_dataset, tmp_path):
    changes = {"train": {"groups": 2, "epochs": 3}, "cluster.workers": 2}
    unbroken, broken = (tiny_config(small_dataset, tmp_path / name, "mpfa", changes) for name in "ab")
    metrics = gloo.run(2, train, unbroken)[0]
    assert metrics["waived_guarantees"] == ["worker-invariant"]
    assert_same_figures(figures(evaluate(unbroken.run.dir)), figures(metrics))
    gloo.run(2, train_until_stopped, broken, 19)
    assert gloo.run(4, train, broken)[0]["resumed_from_step"] > metrics["steps"] / 3
    assert_same_steps(step_values(broken), step_values(unbroken))


@pytest.mark.parametrize(
    ("model", "dim", "on_cpu"),
    [("moment", 128, "fp32"), ("tgn", 172, "fp32"), ("tgn", 256, "bf16"), ("tcl", 64, "bf16")],
)
def test_auto_takes_bf16_where_it_is_faster(model, dim, on_cpu, monkeypatch):
    config = with_changes(Config(), {"model": {"name": model, "dim": dim}, "train.precision": "auto"})
    for has_bf16, expected in ((True, [on_cpu, "bf16"]), (False, ["fp32", "fp32"])):
        monkeypatch.setattr(hardware, "has_fast_bf16", lambda _, has_bf16=has_bf16: has_bf16)
        assert [
            hardware.training_precision(config, torch.device(kind)) for kind in ("cpu", "cuda")
        ] == expected
