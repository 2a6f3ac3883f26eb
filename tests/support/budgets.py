"""Budgets that leave tables a chosen amount of room, found through `plan`."""

from dytag_dist.api.planning import plan
from dytag_dist.config import with_changes
from dytag_dist.sizing.estimate import MARGIN

TABLES = ("node features", "event features", "node state", "event records", "checkpoint's copy of state")


def with_room(config, device, host=None):
    """`device` bytes a worker on an emulated device; `host=0` leaves the host none."""
    roomy = plan(with_changes(config, {"memory.device": "1GiB"}))
    tables = [item for item in roomy["items"] if item["name"] in TABLES]
    working = roomy["per_worker"]["device"] - sum(item["device"] for item in tables)
    changes = {"memory.device": int((working + device) / (1 - MARGIN)) + 1}
    if host is not None:
        in_tables = config.cluster.workers * sum(item["device"] + item["host"] for item in tables)
        changes["memory.host"] = roomy["per_machine"]["host"] - in_tables + host
    return with_changes(config, changes)
