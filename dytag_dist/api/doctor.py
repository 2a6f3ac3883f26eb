"""Check that a cluster can run a job."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dytag_dist.cluster.session import ray_session
from dytag_dist.config import Config

if TYPE_CHECKING:
    from dytag_dist.cluster.doctor import Finding


def doctor(config: Config) -> Iterator["Finding"]:
    """Findings about Ray, software, caches, storage, devices and collectives, as they come in."""
    with ray_session(config.cluster):
        from dytag_dist.cluster.doctor import examine

        yield from examine(config)
