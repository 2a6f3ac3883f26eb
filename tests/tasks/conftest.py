import numpy as np
import pytest

from dytag_dist.data.manifest import Layout
from dytag_dist.data.writer import DatasetWriter


@pytest.fixture
def write_labelled(tmp_path):
    """300 events from 12 users to 8 items. Features show `n % 3` for node `n`, and an event's label."""

    def write(label_of, classes=("a", "b", "c"), name="data"):
        random = np.random.default_rng(0)
        src, dst = random.integers(12, size=300), random.integers(12, 20, size=300)
        label, kinds = label_of(src, dst), np.eye(4, dtype=np.float32)
        events = {
            "src": src,
            "dst": dst,
            "time": np.arange(300) // 2,
            "label": label,
            "features": kinds[label],
        }
        with DatasetWriter(tmp_path / name, Layout(node_feature_width=4, event_feature_width=4)) as writer:
            writer.add("events", events)
            writer.add("nodes", {"id": list(map(str, range(20))), "features": kinds[np.arange(20) % 3]})
            writer.commit(classes=classes, made_by={"command": "test"})
        return str(tmp_path / name)

    return write
