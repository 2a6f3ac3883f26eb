"""Other settings, tasks, homes for the tables and numbers of workers, each against the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dytag_dist.api.planning import plan
from dytag_dist.graph.stream import Stream
from dytag_dist.reporting.inspection import inspect_model
from dytag_dist.training import sizing
from dytag_dist.training.checkpoints import open_checkpoint
from dytag_dist.training.control import Control
from dytag_dist.training.run_folder import RunFolder
from tests.support.gloo import GlooWorkers
from tests.support.gpu import ON_GPU, assert_same_run, short_config, train_on
from tests.support.runs import open_workspace, train
from tests.support.scoring import evaluator
from tests.support.simulated_gpu import simulated_gpu


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("moment", {"protocol": "published", "model.batch_attention": True}),
        ("tgn", {"model.aggregation": "mean", "eval.negatives": "historical", "eval.every_steps": 3}),
        ("cawn", {"model.walk_length": 2, "task.name": "edge_classification"}),
        ("mpfa", {"task.name": "node_classification", "task.dropout": 0.0}),
    ],
)
def test_other_settings_and_tasks(model, changes, on_gpu, small_dataset, tmp_path):
    cpu = short_config(small_dataset, tmp_path / "cpu", model, changes)
    config = short_config(small_dataset, tmp_path / "gpu", model, changes | ON_GPU)
    with on_gpu():
        metrics = train(config)
    assert_same_run(config, metrics, cpu, train(cpu))


@pytest.fixture(scope="module")
def mpfa_on_cpu(small_dataset, tmp_path_factory):
    config = short_config(small_dataset, tmp_path_factory.mktemp("cpu"), "mpfa")
    return config, train(config)


def train_with_homes(kind, config, homes):
    place = sizing.place
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "place", lambda *given: replace(place(*given), **homes))
        return train_on(kind, config)


MAPPED = {"node_features": "mapped", "hot_node_bytes": 60, "event_features": "mapped"}
SHARDED = {"node_features": "sharded", "event_features": "sharded"}
OFF_DEVICE = MAPPED | {"node_state": "host", "records": "disk"}


@pytest.mark.parametrize(
    ("workers", "homes"),
    [(1, OFF_DEVICE), (1, OFF_DEVICE | {"index": "mapped"}), (2, SHARDED), (2, OFF_DEVICE)],
)
def test_tables_in_any_home_on_one_gpu(workers, homes, kind, gloo, mpfa_on_cpu, small_dataset, tmp_path):
    config = short_config(small_dataset, tmp_path, "mpfa", ON_GPU)
    assert_same_run(config, gloo.run(workers, train_with_homes, kind, config, homes)[0], *mpfa_on_cpu)


@pytest.fixture(scope="module")
def nccl():
    workers = GlooWorkers("cpu:gloo,cuda:nccl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        yield workers
    workers.close()


@pytest.mark.gpus
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not several GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
@pytest.mark.parametrize("homes", [{}, SHARDED, OFF_DEVICE], ids=["copied", "sharded", "host"])
@pytest.mark.parametrize("model", ["moment", "mpfa"])
def test_several_gpus_over_nccl(model, homes, strategy, nccl, small_dataset, tmp_path):
    if strategy == "deepspeed":
        pytest.importorskip("deepspeed")
    cpu = short_config(small_dataset, tmp_path / "cpu", model)
    config = short_config(small_dataset, tmp_path / "gpu", model, ON_GPU | {"cluster.strategy": strategy})
    metrics = nccl.run(torch.cuda.device_count(), train_with_homes, "real", config, homes)[0]
    assert_same_run(config, metrics, cpu, train(cpu))


@pytest.mark.parametrize(("index", "home"), [("auto", "device"), ("host", "mapped")])
def test_batches_are_sampled_where_the_plan_puts_the_index(
    index, home, on_gpu, small_dataset, tmp_path, monkeypatch
):
    sampled, cuts = set(), Stream.cuts
    changes = ON_GPU | {"memory.index": index, "protocol": "published"}
    config = short_config(small_dataset, tmp_path, "edgebank", changes)
    with on_gpu():
        (item,) = (item for item in plan(config)["items"] if item["name"] == "events and index")
        workspace = open_workspace(config)
        monkeypatch.setattr(Stream, "cuts", lambda *given: sampled.add(given[1].is_cuda) or cuts(*given))
        evaluator(workspace).measure("validation", None)
    assert (item["home"], sampled) == (home, {home == "device"})
    if home == "device":
        whole, training = workspace.device_streams.values()
        pairs, by_pair = whole.pairs._built
        held = [whole.src, whole.dst, whole.time, whole.index.keys, training.index.keys, pairs, by_pair.keys]
        held += [workspace.node_table.device_rows, workspace.event_table.device_rows]
        assert 0.75 * item["device"] < sum(tensor.nbytes for tensor in held) <= item["device"]


def test_evaluation_reads_the_device_once_for_many_batches(small_dataset, tmp_path):
    changes = ON_GPU | {"eval.batch_size": 6, "eval.candidates": 2}
    with simulated_gpu() as gpu:
        workspace = open_workspace(short_config(small_dataset, tmp_path, "jodie", changes))
        gpu.waits.clear()
        evaluator(workspace).measure("validation", evaluator(workspace).replay(150))
    assert len(gpu.waits) == 2  # the scores, and the ranks


def test_a_report_sees_the_same_details(on_gpu, mpfa_on_cpu, small_dataset, tmp_path):
    cpu, metrics = mpfa_on_cpu
    checkpoint = open_checkpoint(RunFolder(cpu.run.dir), metrics["best_step"])
    with on_gpu():
        found = inspect_model(short_config(small_dataset, tmp_path, "mpfa", ON_GPU), checkpoint, Control())
    for name, expected in inspect_model(cpu, checkpoint, Control()).attention.items():
        np.testing.assert_allclose(found.attention[name], expected, atol=1e-5)
