import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from dytag_dist.api.planning import plan
from dytag_dist.cli import main
from dytag_dist.config import load_config, to_yaml, with_changes
from dytag_dist.errors import ConfigError
from dytag_dist.runs.resolving import resolve
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.sizing import dry_run, hardware
from dytag_dist.sizing.peak import PeakMemory, private_bytes
from dytag_dist.sizing.probe import TensorMeter
from tests.support.budgets import with_room
from tests.support.runs import open_workspace, tiny_config
from tests.support.streams import random_events, write_stream

MIB = 1 << 20
CONFIGS = sorted((Path(__file__).parents[2] / "configs" / "dtgb").glob("*.yaml"))


def sizes(found, kind):
    return {item["name"]: item[kind] for item in found["items"]}


def test_a_plan_gives_the_real_tables_and_builds_nothing(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path / "run", "mpfa", {"cache.dir": str(tmp_path / "cache")})
    found = plan(config)
    assert not list(tmp_path.iterdir())
    workspace = open_workspace(config)
    memory, host, mapped = workspace.new_memory(), sizes(found, "host"), sizes(found, "mapped")
    assert host["node state"] == memory.rows.shard[1:].nbytes
    assert host["event records"] == memory.records.shard[1:].nbytes
    assert host["gradients"] == sum(weight.nbytes for weight in workspace.model.parameters())
    assert mapped["node features"] == workspace.tables.nodes.vectors.nbytes
    assert mapped["event features"] == workspace.tables.events.vectors.nbytes
    cached = sum(array.nbytes for array in map(np.load, (tmp_path / "cache").glob("*/*.npy")))
    assert found["per_machine"]["mapped"] == pytest.approx(cached, rel=0.05)


def test_state_is_split_among_workers_and_mapped_files_count_once(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "mpfa")
    alone, six = plan(config), plan(with_changes(config, {"cluster.workers": 6}), workers_per_machine=2)
    assert 6 * sizes(six, "host")["node state"] == sizes(alone, "host")["node state"]
    assert six["per_machine"]["mapped"] == alone["per_machine"]["mapped"]
    assert six["workers_per_machine"] == 2


def test_validation_within_an_epoch_needs_a_second_state(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "tgn")
    once, twice = (
        sizes(plan(each), "host") for each in (config, with_changes(config, {"eval.every_steps": 3}))
    )
    assert twice["node state"] == 2 * once["node state"]


def test_zero_shards_the_optimizer_and_offload_takes_it_off_the_gpu(small_dataset, tmp_path):
    gpus = {"cluster.device": "cuda", "memory.device": "8GiB", "cluster.workers": 4}
    config = tiny_config(small_dataset, tmp_path, "moment", gpus)
    zero = with_changes(config, {"cluster.strategy": "deepspeed"})
    offloaded = plan(with_changes(zero, {"cluster.offload_optimizer": True}))
    whole, shard = (sizes(plan(each), "device")["optimizer"] for each in (config, zero))
    assert whole == 4 * shard
    assert (sizes(offloaded, "device")["optimizer"], sizes(offloaded, "host")["optimizer"]) == (0, shard)


def test_the_fewest_workers_fit_and_one_fewer_does_not(small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, "moment", {"train.batch_size": 120, "cluster.workers": 4})
    config = with_changes(with_room(config, 0), {"cluster.workers": 1})
    fewest = plan(config)["fewest_workers"]
    fit = [plan(with_changes(config, {"cluster.workers": count}))["fits"] for count in (fewest - 1, fewest)]
    assert fit == [False, True]


def test_the_end_of_a_long_stream_stands_for_all_of_it(small_dataset, tmp_path, monkeypatch):
    config = tiny_config(small_dataset, tmp_path, "mpfa")
    whole = sizes(plan(config), "host")
    monkeypatch.setattr(dry_run, "MOST_EVENTS", 120)
    assert sizes(plan(config), "host") == pytest.approx(whole, rel=0.35)


def test_a_containers_limit_is_the_default_budget(small_dataset, tmp_path, monkeypatch):
    for name, content in {"unlimited": "max\n", "limited": f"{900 * MIB}\n"}.items():
        (tmp_path / name).write_text(content)
    files = [tmp_path / name for name in ("absent", "unlimited", "limited")]
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", files)
    assert plan(tiny_config(small_dataset, tmp_path / "run"))["budgets"]["host"] == 900 * MIB


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU to measure")
def test_planning_for_an_absent_gpu_asks_for_its_size(small_dataset, tmp_path):
    with pytest.raises(ConfigError, match=r"memory\.device"):
        plan(tiny_config(small_dataset, tmp_path, changes={"cluster.device": "cuda"}))


def test_the_command_prints_a_table_or_json_and_fails_if_the_run_would(small_dataset, capsys):
    words = ["plan", f"data.path={small_dataset}", "model.name=tgn", "cluster.device=cpu"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fewest_workers"] == 1
    assert main([*words, "memory.host=20MB"]) == 1
    printed = capsys.readouterr().out
    assert "does not fit" in printed
    assert next(line for line in printed.splitlines() if line.startswith("node state")).split()[2] == "disk"


def test_the_meter_counts_new_tensors_while_they_live():
    old = torch.zeros(1000)
    with TensorMeter() as meter:
        old.add_(1)[:500].view(5, -1)
        first = old + 1
        second = first[:250] * 2
        del first
    assert (meter.peak, meter.alive) == (5000, second.nbytes)


def test_peak_memory_counts_what_is_written_and_not_what_is_mapped(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100 * MIB))
    gc.collect()  # or earlier tests' garbage could go while this one measures
    hardware.release_freed_memory()
    before, peak = private_bytes(psutil.Process()), PeakMemory(torch.device("cpu"))
    mapped = np.memmap(tmp_path / "file", np.uint8, "r")
    assert not mapped.any()
    assert peak.read() - before < 30 * MIB
    written = np.ones(100 * MIB, np.uint8)
    peak.read()
    del written
    assert peak.read() - before > 70 * MIB


def test_the_planned_peak_is_within_a_fifth_of_a_real_runs(tmp_path):
    events = random_events(events=12_000, nodes=3_000, timestamps=600)
    dataset = write_stream(tmp_path / "dataset", *events, nodes=100_000, event_width=256)
    words = [f"data.path={dataset}", f"run.dir={tmp_path / 'run'}", "model.name=mpfa", "cluster.device=cpu"]
    config = load_config(
        None, [*words, "train={start_fraction: 0.8, max_steps: 6, precision: fp32}", "eval.enabled=false"]
    )
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    subprocess.run([sys.executable, "-m", "dytag_dist", "train", tmp_path / "config.yaml"], check=True)
    measured = RunFolder(config.run.dir).metrics()["peak_memory_bytes"]
    assert plan(config)["peak_memory_bytes"] == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_the_dtgb_configs_resolve(file, small_dataset, tmp_path):
    config = resolve(load_config(str(file), [f"data.path={small_dataset}", f"run.dir={tmp_path}"])).config
    assert config.model.name == ("mpfa" if file.stem.endswith("_mpfa") else "moment")
    assert config.train.batch_size == config.train.lr_batch_size or config.train.warmup_steps
