import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dytag_dist.api.planning import plan
from dytag_dist.distributed.control import Control
from dytag_dist.errors import Preempted, RunError
from dytag_dist.sizing.estimate import estimate
from dytag_dist.sizing.hardware import Machine
from dytag_dist.sizing.placement import Placement, Room, TableSizes, place
from dytag_dist.sizing.requirements import Requirements
from tests.support.budgets import with_room
from tests.support.runs import assert_same_figures, figures, open_workspace, step_values, tiny_config, train
from tests.support.streams import random_events, write_stream

SIZES = TableSizes(node_features=40, event_features=400, node_state=20, records=50, snapshot=20)


@pytest.mark.parametrize(
    ("device", "host", "expected"),
    [
        (510, 20, Placement("copied", "copied", "device", "device", "host")),
        (210, 20, Placement("copied", "sharded", "device", "device", "host")),
        (130, 70, Placement("sharded", "sharded", "device", "host", "host")),
        (70, 70, Placement("copied", "mapped", "device", "host", "host", hot_event_bytes=10)),
        (5, 40, Placement("mapped", "mapped", "host", "disk", "host", hot_node_bytes=5)),
        (0, 20, Placement("mapped", "mapped", "host", "disk", "disk")),
        (-9, -9, Placement("mapped", "mapped", "disk", "disk", "disk")),
    ],
)
def test_tables_leave_the_device_and_then_the_host_as_room_shrinks(device, host, expected):
    assert place(SIZES, Room(device, host), workers=4) == expected


@settings(max_examples=200)
@given(st.lists(st.integers(0, 100), min_size=7, max_size=7), st.integers(1, 5), st.booleans())
def test_a_placement_never_exceeds_its_room(numbers, workers, emulated):
    sizes, room = TableSizes(*numbers[:5]), Room(*(2 * size for size in numbers[5:]), emulated)
    found = place(sizes, room, workers)
    taken = {"device": found.hot_node_bytes + found.hot_event_bytes, "host": 0, "disk": 0, "mapped": 0}
    for name, size in vars(sizes).items():
        home = getattr(found, name)
        taken["device" if home in ("copied", "sharded") else home] += size / (
            workers if home == "sharded" else 1
        )
    assert taken["device"] <= room.device
    assert taken["host"] + emulated * taken["device"] <= room.host


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Bytes: 2,480 of node features, 9,640 of event features; for MPFA 3,360 of state, 17,280 of records."""
    folder = tmp_path_factory.mktemp("placed") / "dataset"
    return write_stream(folder, *random_events(), node_width=40, event_width=20)


def mpfa(dataset, run, changes=None):
    return tiny_config(dataset, run, "mpfa", {"train.epochs": 1, "train.batch_size": 24} | (changes or {}))


@pytest.fixture(scope="module")
def unbudgeted(dataset, tmp_path_factory):
    config = mpfa(dataset, tmp_path_factory.mktemp("unbudgeted"))
    return figures(train(config)), step_values(config)


def placement_of(config):
    return open_workspace(config, training=True).placement


@pytest.mark.parametrize(
    ("workers", "device", "host", "homes"),
    [
        (1, 40_000, None, "copied copied device device host"),
        (1, 7_000, None, "copied hot device host host"),
        (1, 1_000, None, "hot mapped host host host"),
        (1, 0, 0, "mapped mapped disk disk disk"),
        (3, 20_000, None, "copied copied device device host"),
        (3, 11_000, None, "sharded sharded device device host"),
        (3, 2_500, None, "sharded hot device host host"),
        (3, 500, None, "hot mapped host host host"),
        (3, 0, 0, "mapped mapped disk disk disk"),
    ],
)
def test_every_placement_trains_alike_and_is_the_planned_one(
    workers, device, host, homes, unbudgeted, gloo, dataset, tmp_path
):
    config = with_room(mpfa(dataset, tmp_path, {"cluster.workers": workers}), device, host)
    (found,) = set(gloo.run(workers, placement_of, config))
    assert vars(found) == plan(config)["placement"]
    nodes = "hot" if found.hot_node_bytes >= 80 else found.node_features
    events = "hot" if found.hot_event_bytes >= 40 else found.event_features
    assert [nodes, events, found.node_state, found.records, found.snapshot] == homes.split()
    metrics = gloo.run(workers, train, config)[0]
    np.testing.assert_allclose(step_values(config), unbudgeted[1], rtol=5e-3 if workers > 1 else 0)
    assert_same_figures(figures(metrics), unbudgeted[0])


def test_a_run_that_was_on_disk_continues_on_a_device(unbudgeted, dataset, tmp_path):
    class StopAtOnce(Control):
        def should_stop(self):
            return True

    config = mpfa(dataset, tmp_path)
    for _ in range(2):
        with pytest.raises(Preempted):
            train(with_room(config, 0, 0), StopAtOnce())
    assert train(with_room(config, 40_000))["resumed_from_step"] > 1
    np.testing.assert_array_equal(step_values(config), unbudgeted[1])


@pytest.mark.parametrize(
    ("key", "cause"), [("memory.device", "device memory"), ("memory.host", "host memory")]
)
def test_a_run_that_cannot_fit_says_so_before_it_writes(key, cause, dataset, tmp_path):
    with pytest.raises(RunError, match=rf"does not fit.*{cause}.*has 10\.0 KiB.*{key}"):
        train(mpfa(dataset, tmp_path, {key: "10KiB"}))
    assert not list(tmp_path.iterdir())


def test_only_what_was_measured_can_refuse_a_run_on_a_gpu(dataset, tmp_path):
    config = mpfa(dataset, tmp_path)
    needs = Requirements.of(open_workspace(config), training=True)
    small, tiny = (
        estimate(needs, config, Machine(True, size, 1 << 30, 1 << 30, 1), 1) for size in (1 << 29, 1 << 10)
    )
    assert small.shortfall and not small.surely_fails
    assert tiny.surely_fails
