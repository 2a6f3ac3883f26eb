"""Check that a cluster can run a job."""

from collections.abc import Iterator

from dytag_dist.cluster.doctor import Finding, examine
from dytag_dist.cluster.session import ray_session
from dytag_dist.config import Config


def doctor(config: Config) -> Iterator[Finding]:
    """Findings about Ray, software, caches, storage, devices and collectives, as they come in."""
    with ray_session(config.cluster):
        yield from examine(config)
