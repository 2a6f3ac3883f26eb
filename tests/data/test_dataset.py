import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import Layout
from dytag_dist.data.writer import DatasetWriter
from dytag_dist.errors import DataError

TIMES = [1, 1, 2, 2, 2, 5, 9]


def add_events(writer, times):
    writer.add("events", {"src": np.zeros(len(times), int), "dst": np.zeros(len(times), int), "time": times})


def write(url, piece=7):
    with DatasetWriter(url, Layout(), shard_rows=3) as writer:
        for start in range(0, len(TIMES), piece):
            add_events(writer, TIMES[start : start + piece])
        writer.add("nodes", {"id": ["a"]})
        return writer.commit((), {})


def test_shards_are_plain_parquet_and_do_not_depend_on_the_pieces(tmp_path):
    manifest = write(tmp_path / "a").manifest
    assert (manifest.events, manifest.timestamps, len(manifest.shards["events"])) == (7, 4, 3)
    assert pd.read_parquet(tmp_path / "a/events")["time"].tolist() == TIMES
    assert write(tmp_path / "b", piece=2).manifest.fingerprint == manifest.fingerprint


def test_a_killed_write_is_invisible_and_is_cleared_by_the_next(tmp_path):
    add_events(DatasetWriter(tmp_path, Layout(), shard_rows=1), [3, 4])
    with pytest.raises(DataError, match="no dataset"):
        Dataset.open(tmp_path)
    write(tmp_path)
    assert pd.read_parquet(tmp_path / "events")["time"].tolist() == TIMES


@pytest.mark.parametrize("place", ["tmp_path", "s3"])
def test_of_two_racing_appends_exactly_one_lands(request, place):
    url = f"{request.getfixturevalue(place)}/data"
    base = write(url).manifest
    both_ready = threading.Barrier(2, timeout=60)

    def append(time):
        with DatasetWriter(url, base, base, shard_rows=1) as writer:
            add_events(writer, [time])
            both_ready.wait()
            try:
                writer.commit((), {})
            except DataError:
                return None
        return time

    with ThreadPoolExecutor(2) as pool:
        winners = list(filter(None, pool.map(append, [10, 11])))
    assert len(winners) == 1
    assert Dataset.open(url).read("events")["time"].to_pylist() == TIMES + winners
    assert Dataset.open(url, 1).read("events")["time"].to_pylist() == TIMES


def test_damage_and_later_formats_are_named(tmp_path):
    dataset = write(tmp_path)
    (tmp_path / dataset.manifest.shards["events"][1].path).write_bytes(b"cut")
    with pytest.raises(DataError, match="parquet is damaged"):
        dataset.read("events")
    with pytest.raises(DataError, match="no version 2"):
        Dataset.open(tmp_path, 2)
    (tmp_path / "manifests/000002.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(DataError, match="newer dytag-dist"):
        Dataset.open(tmp_path)


def test_events_must_come_in_time_order(tmp_path):
    with pytest.raises(ValueError, match="time order"):
        add_events(DatasetWriter(tmp_path, Layout()), [2, 1])
