"""A real two-node Ray cluster on loopback, with the Jobs API, a token, and a cache for each node."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from dytag_dist.cluster.embedded import local_cluster, loopback_environment, supervise
from dytag_dist.cluster.internals import start_node

CPUS_PER_NODE = 2


@dataclass(frozen=True)
class TwoNodes:
    address: str
    dashboard: str
    environment: dict[str, str]  # What a client needs, the token above all.
    caches: list[Path]  # The head's comes first.


@contextmanager
def two_node_cluster(folder, node_environment):
    """Only the nodes get `node_environment`, as with credentials on a real cluster."""
    environment, caches = loopback_environment(), [folder / "head-cache", folder / "other-cache"]
    on_nodes = {**node_environment, **environment, "NODE_CACHES": os.pathsep.join(map(str, caches))}
    with local_cluster(on_nodes, module=__name__) as addresses:
        yield TwoNodes(*addresses.split(), environment, caches)


def _start_nodes(folder):
    head_cache, other_cache = os.environ["NODE_CACHES"].split(os.pathsep)
    # Like a real node, these have the dependencies, but get the user's code only if it is shipped.
    del os.environ["PYTHONPATH"]
    os.chdir(folder)
    common = {"num_cpus": CPUS_PER_NODE, "num_gpus": 0, "object_store_memory": 2**27}
    with patch.dict(os.environ, DYTAG_CACHE=head_cache):
        # With no port named, the dashboard binds the first free one; one chosen here could be taken by then.
        head = start_node(folder, "head", head=True, dashboard_port=None, **common)
    (folder / "ray_current_cluster").write_text(head.gcs_address)
    with patch.dict(os.environ, DYTAG_CACHE=other_cache):
        own = {"temp_dir": str(folder / "other"), "webui": ""}
        start_node(folder, "other", head=False, gcs_address=head.gcs_address, **own, **common)
    _start_jobs_api(head, folder)
    return f"{head.gcs_address} http://{head.webui_url}"


def _start_jobs_api(head, folder):
    """Four of the dashboard's modules: the others cost time, and one probes cloud metadata addresses."""
    from ray._private import node, services

    start_process = services.start_ray_process

    def with_few_modules(command, *args, **options):
        return start_process(
            [*command, "--modules-to-load=JobHead,NodeHead,StateHead,TrainHead"], *args, **options
        )

    # A second guard against those probes, should a later Ray ignore the first.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with (
        patch.object(services, "start_ray_process", with_few_modules),
        patch.dict(os.environ, HOME=str(folder), RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/"),
    ):
        node.Node.start_api_server(head, include_dashboard=True, raise_on_failure=True)


if __name__ == "__main__":
    supervise(_start_nodes)
