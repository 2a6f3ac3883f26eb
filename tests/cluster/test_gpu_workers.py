"""What a worker reserves beside a GPU, and what becomes of a GPU that Ray counts and torch cannot use."""

from collections import Counter

import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.cluster.resources import room_for_workers, worker_shape
from dytag_dist.cluster.session import ray_session
from dytag_dist.cluster.train import run_on_workers
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ClusterError

H100 = "accelerator_type:H100"


def shape_on(nodes, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": node} for node in nodes])
        patch.setattr(ray, "cluster_resources", lambda: sum(map(Counter, nodes), Counter()))
        return worker_shape(ClusterConfig(**settings))


@pytest.mark.parametrize(
    ("nodes", "settings", "cpus"),
    [
        ([{"CPU": 2}, {"CPU": 96, "GPU": 8}], {}, 7),
        ([{"CPU": 96, "GPU": 8}, {"CPU": 4, "GPU": 1}], {}, 4),
        ([{"CPU": 96, "GPU": 8, H100: 1}, {"CPU": 4, "GPU": 1}], {"gpu_type": "H100"}, 7),
        ([{"CPU": 8, "GPU": 1}], {"gpus_per_worker": 0.25}, 2),
        ([{"CPU": 2, "GPU": 4}], {}, 1),
        ([{"CPU": 96, "GPU": 8}], {"cpus_per_worker": 2}, 2),
        ([{"CPU": 96, "GPU": 8}], {"device": "cpu"}, 1),
        ([{"CPU": 96}], {"device": "cuda"}, 1),
    ],
)
def test_a_gpu_worker_gets_its_share_of_the_cores_as_threads(nodes, settings, cpus):
    shape = shape_on(nodes, **settings)
    assert shape.resources["CPU"] == shape.threads == cpus


@given(
    st.lists(st.fixed_dictionaries({"CPU": st.integers(0, 64), "GPU": st.integers(0, 8)}), min_size=1),
    st.sampled_from([None, 0.3, 0.5]),
)
def test_those_cores_never_cost_a_node_a_worker(nodes, share):
    needs = shape_on(nodes, device="cuda", gpus_per_worker=share).resources
    assert room_for_workers(nodes, needs, "pack") == room_for_workers(nodes, needs | {"CPU": 1}, "pack")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_gpu_that_torch_cannot_use_is_left_alone_or_refused(monkeypatch, caplog):
    def job(_):
        import torch

        return torch.get_num_threads()

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 3, "GPU": 1}')
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with ray_session(ClusterConfig()):
        assert run_on_workers(job, ClusterConfig(), Control()) == 3
        assert "Ray sees a GPU, but this runs on CPUs, since torch" in caplog.text
        with pytest.raises(ClusterError, match=r"cannot use its GPU, since torch .*cluster\.device=cpu"):
            run_on_workers(job, ClusterConfig(workers=2, device="cuda"), Control())
    assert "Restart" not in caplog.text
