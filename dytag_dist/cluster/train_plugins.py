"""Our parts inside Ray Train's controller. They do not import torch, so the controller need not."""

from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

from dytag_dist.cluster.worker import catch_sigterm


class WorkerSetup(BackendConfig):
    """Stands in for `TorchConfig`: the workers form their process group themselves."""

    backend = "dytag"

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs.

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(catch_sigterm)


class AlreadyRoom(FixedScalingPolicy):
    """The driver has waited for room, so no further actor is started to ask the autoscaler for it."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass
