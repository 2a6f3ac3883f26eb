"""Where each table lives, given the memory that there is."""

from dataclasses import dataclass

from dytag_dist.store.features import FeatureHome
from dytag_dist.store.table import Home


@dataclass(frozen=True)
class TableSizes:
    """Bytes: of the whole feature tables, and of one worker's share of the others."""

    node_features: int
    event_features: int
    node_state: int
    records: int
    snapshot: int  # the copy of node state that a checkpoint is written from


@dataclass
class Room:
    """What tables may take, in bytes for each worker."""

    device: int
    host: int
    emulated: bool = False  # whether the device is really a part of the host

    @property
    def free_on_device(self) -> int:
        return max(0, min(self.device, self.host) if self.emulated else self.device)

    def take_device(self, size: int) -> bool:
        if size > self.free_on_device:
            return False
        self.device, self.host = self.device - size, self.host - size * self.emulated
        return True

    def take_host(self, size: int) -> Home:
        if size > max(0, self.host):
            return "disk"
        self.host -= size
        return "host"

    def take(self, size: int) -> Home:
        return "device" if size and self.take_device(size) else self.take_host(size)


@dataclass(frozen=True)
class Placement:
    node_features: FeatureHome
    event_features: FeatureHome
    node_state: Home
    records: Home
    snapshot: Home
    hot_node_bytes: int = 0  # of the device, for the most used rows of a mapped table
    hot_event_bytes: int = 0


def place(sizes: TableSizes, room: Room, workers: int) -> Placement:
    """Gives the device to the tables that a step reads most, sharded first and copied if room remains."""
    room = Room(room.device, room.host, room.emulated)
    node_state, snapshot = room.take(sizes.node_state), room.take_host(sizes.snapshot)
    features = (sizes.node_features, sizes.event_features)
    shares = [-(-size // workers) for size in features]
    homes: list[FeatureHome] = ["sharded" if size and room.take_device(size) else "mapped" for size in shares]
    records = room.take(sizes.records)
    hot = [0, 0]
    for number, size in enumerate(features):
        if homes[number] == "sharded" and room.take_device(size - shares[number]):
            homes[number] = "copied"
    for number, size in enumerate(features):  # nodes first: a few of them take part in most events
        if homes[number] == "mapped":
            hot[number] = min(size, room.free_on_device)
            room.take_device(hot[number])
    return Placement(homes[0], homes[1], node_state, records, snapshot, hot[0], hot[1])
