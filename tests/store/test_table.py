import mmap
import os
import time

import numpy as np
import pytest
import torch

from dytag_dist.distributed import group as group_module
from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.errors import StorageError
from dytag_dist.store.paging import MappedRows, moved_to_disk
from dytag_dist.store.routes import Route
from dytag_dist.store.table import ShardedTable

ROWS, WIDTH = 23, 3


def check_against_a_dense_table(home, scratch):
    group, random = WorkerGroup.join("cpu"), np.random.default_rng(0)
    table = ShardedTable.zeros(ROWS, WIDTH, group, home, scratch)
    dense = torch.zeros(ROWS + 1, WIDTH)  # with row -1
    for _ in range(12):  # every worker draws the same, and some are left with no ids
        ids = random.permutation(ROWS)[: random.integers(8)]
        dense[ids] = values = torch.from_numpy(random.random((len(ids), WIDTH), np.float32))
        senders = random.integers(group.size, size=len(ids))
        route, arriving = Route.for_writing(ids, senders, np.arange(len(ids)), group)
        assert ids[arriving].tolist() == route.ids.tolist()
        table.write(route, values * torch.from_numpy(senders == group.rank)[:, None])
        ids = [random.integers(-1, ROWS, random.integers(ROWS)) for _ in range(group.size)][group.rank]
        assert torch.equal(table.read(Route.for_reading(ids, group)), dense[ids])
    owned = table.owned(5, ROWS)
    assert torch.equal(table.get(owned), dense[owned])
    return owned.tolist(), len(table.shard) - 1


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("home", ["device", "host", "disk"])
def test_a_table_reads_what_any_worker_wrote(home, workers, gloo, tmp_path):
    owned, sizes = zip(*gloo.run(workers, check_against_a_dense_table, home, tmp_path), strict=True)
    assert sorted(row for rows in owned for row in rows) == list(range(5, ROWS))
    assert set(sizes) == {-(-ROWS // workers)}
    assert not list(tmp_path.iterdir())


def bytes_sent_for_a_read(scratch):
    group = WorkerGroup.join("cpu")
    table = ShardedTable.zeros(ROWS, WIDTH, group, "host", scratch)
    table.read(Route.for_reading(np.arange(6), group))
    return group.traffic.sent


def test_traffic_counts_only_what_leaves_a_worker(gloo, tmp_path):
    envelopes, rows = 2 * 8 * (2 + group_module._ENVELOPE_WORDS // 3), 4 * WIDTH * 4
    assert gloo.run(3, bytes_sent_for_a_read, tmp_path) == [envelopes + rows] * 3


def check_routes():
    group, random = WorkerGroup.join("cpu"), np.random.default_rng(0)
    for counts in ([0, 0, 0], [5, 0, 9], [4, 9000, 4], [2000, 1, 1]):  # the third overfills an envelope
        asked = [random.integers(1 << 40, size=count) for count in counts]
        everyone, mine = np.concatenate(asked), asked[group.rank]
        route = Route.for_reading(mine, group)
        assert route.ids.tolist() == everyone[everyone % group.size == group.rank].tolist()
        assert route.from_owners(torch.from_numpy(route.ids), group).tolist() == mine.tolist()


def test_a_route_reaches_the_owners_in_rank_order_and_leads_back(gloo):
    gloo.run(3, check_routes)


def test_a_full_disk_is_reported_before_the_table_is_used(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(StorageError, match=r"1\.0 KiB.*No space left.*cache\.dir"):
        ShardedTable.zeros(63, 4, WorkerGroup.join("cpu"), "disk", tmp_path)


def test_a_tensor_keeps_its_values_on_disk(tmp_path):
    for values in (torch.rand(5, 3), torch.rand(0, 3)):
        assert torch.equal(moved_to_disk(values, tmp_path), values)


@pytest.mark.parametrize("width", [1, 384, 3000])
def test_exactly_the_pages_of_the_rows_are_requested(width, tmp_path):
    requested, header, page = set(), 128, mmap.PAGESIZE

    class Recording(mmap.mmap):
        def madvise(self, advice, *span):
            super().madvise(advice, *span)
            if advice == mmap.MADV_WILLNEED:
                requested.update(range(span[0] // page, sum(span) // page))

    values = np.random.default_rng(0).random((500, width), np.float32)
    (tmp_path / "table").write_bytes(bytes(header) + values.tobytes())
    with (tmp_path / "table").open("r+b") as file:
        table = MappedRows(np.ndarray(values.shape, np.float32, Recording(file.fileno(), 0), header))
    rows = [499, 0, *range(100, 220), 7, 300, 7]
    np.testing.assert_array_equal(table.select(torch.tensor(rows), torch.device("cpu")), values[rows])
    offsets = header + 4 * (width * np.array(rows)[:, None] + np.arange(width))
    assert requested == set(np.unique(offsets // page))


def gives_up_on_an_absent_peer(kind):
    group = WorkerGroup.join("cpu", timeout=1)
    group.gather(None)
    group = group.side_channel() if kind == "side" else group.split(2)
    if group.rank:
        return time.sleep(2)
    with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
        group.sum(torch.ones(1))
    return True


@pytest.mark.parametrize(("kind", "workers"), [("side", 2), ("split", 4)])
def test_every_further_group_keeps_to_the_clusters_timeout(kind, workers, gloo):
    assert gloo.run(workers, gives_up_on_an_absent_peer, kind)[0]
