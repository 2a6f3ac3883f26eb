"""`dytag train` on several GPUs as users run it, through Ray, against the same run on CPU workers."""

import pytest
import torch

import dytag_dist as dytag
from dytag_dist.cluster.session import ray_session
from dytag_dist.config.cluster import ClusterConfig
from tests.support.gpu import short_config
from tests.support.runs import assert_same_figures, assert_same_steps, figures, step_values, train

pytestmark = [
    pytest.mark.gpus,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not several GPUs"),
]
DEVICE, WORKERS = "cuda", min(4, torch.cuda.device_count() // 2 * 2)
OFFLOADING = {"cluster.strategy": "deepspeed", "cluster.offload_optimizer": True}


@pytest.fixture(scope="module", autouse=True)
def one_cluster():
    pytest.importorskip("ray")
    with ray_session(ClusterConfig()):
        yield


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("moment_pair", {}),
        ("mpfa", {}),
        ("tgn", {"train.groups": 2}),
        ("moment", OFFLOADING),
        ("mpfa", OFFLOADING | {"cluster.zero_stage": 3}),
    ],
    ids=["default", "node memory", "groups", "offloading", "offloading in stage 3"],
)
def test_a_run_is_that_of_the_fewest_cpu_workers(model, changes, gloo, small_dataset, tmp_path):
    if "cluster.strategy" in changes:
        pytest.importorskip("deepspeed")
    groups = changes.get("train.groups", 1)
    cpu = short_config(
        small_dataset, tmp_path / "cpu", model, {"train.groups": groups, "cluster.workers": groups}
    )
    placed = {"cluster.device": DEVICE, "cluster.workers": WORKERS, "cluster.max_restarts": 0}
    config = short_config(small_dataset, tmp_path / "gpu", model, changes | placed)
    metrics, expected = dytag.train(config).metrics, gloo.run(groups, train, cpu)[0]
    assert (metrics["device"], metrics["workers"]) == (DEVICE, WORKERS)
    assert_same_steps(step_values(config), step_values(cpu))
    assert_same_figures(figures(metrics), figures(expected))
