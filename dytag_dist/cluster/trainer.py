"""A `TorchTrainer` that starts few processes, and that the driver can watch and abort.

`fit` blocks, takes over Ctrl-C, and starts helper actors for Ray Data and checkpoints that cost seconds
each. Changing that takes Ray Train's internals; their use is confined to this file and `train_plugins`.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback, BackendSetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import create_failure_policy
from ray.train.v2._internal.util import ObjectRefWrapper

from dytag_dist.cluster.embedded import is_embedded
from dytag_dist.cluster.resources import WorkerShape
from dytag_dist.cluster.train_plugins import AlreadyRoom, WorkerSetup
from dytag_dist.config.cluster import ClusterConfig

ABORT_TIMEOUT_S = 8
CONTROLLER_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


def beside_driver(actor_class: type, **options: Any) -> Any:
    """An actor class that reserves nothing and shares the driver's node, and so its fate."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT", **options)(actor_class)


class WatchedTrainer(TorchTrainer):
    """One attempt: the driver decides about restarts, since it knows which failures deserve one."""

    def __init__(self, work: Callable[[], None], config: ClusterConfig, shape: WorkerShape) -> None:
        super().__init__(
            work,
            torch_config=WorkerSetup(),
            scaling_config=ScalingConfig(
                num_workers=config.workers,
                use_gpu=shape.gpus > 0,
                resources_per_worker=shape.resources,
                placement_strategy=config.placement.upper(),
            ),
            run_config=RunConfig(
                name=f"dytag-{uuid.uuid4().hex[:12]}",
                storage_path="/dytag-ray-train",
                storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
                failure_config=FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )

    def start(self) -> None:
        callbacks = [
            AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            BackendSetupCallback(self.backend_config),
        ]
        if ray.get_runtime_context().get_actor_id() and not is_embedded():
            # A job's end frees its reservations, but a killed trial's does not. This needs the dashboard.
            callbacks.append(PlacementGroupCleanerCallback())
        self._work = ObjectRefWrapper(self._get_train_func())
        self._controller = beside_driver(
            TrainController, runtime_env={"env_vars": CONTROLLER_ENVIRONMENT}
        ).remote(
            train_fn_ref=self._work,
            train_run_context=self.train_run_context,
            scaling_policy=AlreadyRoom(self.scaling_config),
            failure_policy=create_failure_policy(self.run_config.failure_config),
            callbacks=callbacks,
        )
        self._running = self._controller.run.remote()

    def has_ended(self) -> bool:
        return bool(ray.wait([self._running], timeout=0)[0])

    def failure(self) -> BaseException | None:
        """Why Ray Train ended the attempt, once it has."""
        try:
            ray.get(self._running)
            error = ray.get(self._controller.get_training_failed_error.remote(), timeout=60)
        except ray.exceptions.RayError as lost:
            return lost
        causes = [
            *getattr(error, "worker_failures", {}).values(),
            getattr(error, "controller_failure", error),
        ]
        return causes[0]

    def abort(self) -> None:
        """End the workers, wherever they are."""
        with suppress(ray.exceptions.RayError):
            ray.get(self._controller.abort.remote(), timeout=ABORT_TIMEOUT_S)
        ray.kill(self._controller)
