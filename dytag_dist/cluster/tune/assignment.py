"""What travels between the driver and a trial's process. Workers import this, so it imports little."""

import pickle
from dataclasses import dataclass
from typing import Any

from dytag_dist.cluster.shipping import Surroundings
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.errors import DytagError

STARTED = {"kind": "started"}


@dataclass(frozen=True, repr=False)
class Assignment:
    """The job stays pickled until its process can import what the driver can."""

    job: bytes
    cluster: ClusterConfig
    threads: int
    surroundings: Surroundings


@dataclass(frozen=True)
class Ending:
    value: Any = None
    error: DytagError | None = None
    crashed: bool = False  # so the process, or its GPU context, may be unfit for another job


@dataclass(frozen=True)
class Report:
    news: dict[str, Any] | Ending | None
    warnings: list[str]


def announced(job: bytes, control: Any) -> Any:
    """Tells the driver that the wait for resources is over."""
    control.emit(STARTED)
    return pickle.loads(job)(control)
