"""Run one job on a group of Ray Train workers, and restart the group when it loses one."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dytag_dist.cluster.session import ray_session
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ClusterError, Preempted

logger = logging.getLogger(__name__)

T = TypeVar("T")


def run_on_workers(job: Callable[[Any], T], config: ClusterConfig, control: Control) -> T:
    """Call `job` on every worker, with torch.distributed initialised, and return rank 0's value.

    The job gets a `Control` linked to `control`, which is only ever called from this thread. After a
    restart the job is simply called again, so it must resume by itself.
    """
    with ray_session(config, preload="dytag_dist.cluster.attempt"):
        from dytag_dist.cluster.attempt import GroupLost, RoomTaken, attempt
        from dytag_dist.cluster.resources import check_capacity, wait_for_room, worker_shape

        shape = worker_shape(config)
        check_capacity(config, shape)
        restarts, deadline = 0, time.monotonic() + config.max_wait
        while True:
            wait_for_room(config, shape, control.should_stop, deadline)
            try:
                return attempt(job, config, shape, control)
            except RoomTaken:
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"other jobs took the room for all of cluster.max_wait={config.max_wait:g} s"
                    ) from None
            except GroupLost as loss:
                if control.should_stop():
                    raise Preempted(f"stopped, but {loss}; the same command resumes") from None
                if restarts == config.max_restarts:
                    raise ClusterError(
                        f"{loss}; gave up after cluster.max_restarts={restarts}, but the same command resumes"
                    ) from None
                restarts, deadline = restarts + 1, time.monotonic() + config.max_wait
                logger.warning("Restart %d of %d: %s.", restarts, config.max_restarts, loss)
