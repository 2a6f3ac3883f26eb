"""Where each table lives, given the memory that there is."""

from dataclasses import dataclass

from dytag_dist.store.features import FeatureHome
from dytag_dist.store.table import Home


@dataclass(frozen=True)
class TableSizes:
    """Whole tables, in bytes."""

    node_features: int
    event_features: int
    node_state: int
    records: int


@dataclass(frozen=True)
class Room:
    """What tables may take, in bytes for each worker."""

    device: int
    host: int


@dataclass(frozen=True)
class Placement:
    node_features: FeatureHome
    event_features: FeatureHome
    node_state: Home
    records: Home
    hot_bytes: int  # device memory left for the most used rows of each mapped feature table


def place(sizes: TableSizes, room: Room, workers: int, state_workers: int) -> Placement:
    """Gives the device to the tables that a step reads most, sharded first and copied if room remains."""
    device, host = room.device, room.host

    def state_home(size: int) -> Home:
        nonlocal device, host
        shard = -(-size // state_workers)
        if 0 < shard <= device:
            device -= shard
            return "device"
        if shard <= host:
            host -= shard
            return "host"
        return "disk"

    node_state = state_home(sizes.node_state)
    features = (sizes.node_features, sizes.event_features)
    homes: list[FeatureHome] = ["mapped", "mapped"]
    for number, size in enumerate(features):
        if 0 < size // workers <= device:
            homes[number], device = "sharded", device - size // workers
    records = state_home(sizes.records)
    for number, size in enumerate(features):
        if homes[number] == "sharded" and size - size // workers <= device:
            homes[number], device = "copied", device - (size - size // workers)
    mapped = sum(home == "mapped" and size > 0 for home, size in zip(homes, features, strict=True))
    return Placement(homes[0], homes[1], node_state, records, device // mapped if mapped else 0)
