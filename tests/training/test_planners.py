import threading
import time

import pytest
import torch

from dytag_dist.distributed.group import WorkerGroup
from dytag_dist.training.planners import Planners

ALONE = WorkerGroup(torch.device("cpu"))


@pytest.mark.parametrize(("threads", "ahead"), [(0, 0), (1, 2), (3, 4)])
def test_batches_are_prepared_in_order_and_not_too_far_ahead(threads, ahead):
    drawn, routed = [], []

    def plan(number):
        time.sleep(0.002 * (number % 3))
        return 10 * number

    batches = (drawn.append(number) or number for number in range(9))
    results = Planners(threads).map(
        plan, lambda planned, _: routed.append(planned) or planned, batches, ALONE
    )
    for number, result in enumerate(results):
        assert result == 10 * number
        assert len(drawn) == min(9, number + 1 + ahead)
    assert routed == list(range(0, 90, 10))


def test_threads_plan_side_by_side():
    meeting = threading.Barrier(3, timeout=60)
    assert sorted(Planners(3).map(lambda _: meeting.wait(), lambda place, _: place, range(3), ALONE)) == [
        0,
        1,
        2,
    ]


def test_a_failure_ahead_surfaces_at_its_own_batch():
    results = Planners(2).map(lambda batch: 6 // batch, lambda planned, _: planned, [3, 2, 0, 1], ALONE)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def nested_and_abandoned():
    group, planners = WorkerGroup.join("cpu"), Planners(2)

    def agreed(batches):
        def plan(number):
            time.sleep(0.003 * ((number + group.rank) % 3))
            return number

        return planners.map(plan, lambda number, channel: channel.gather(number), batches, group)

    found = []
    for _, outer in zip(range(3), agreed(range(20)), strict=False):
        found += [outer, *agreed(range(100, 103)), group.gather(-1)]
    return [*found, *agreed(range(50, 53))]


def test_workers_ask_in_one_order_when_loaders_nest_or_end_early(gloo):
    for found in gloo.run(2, nested_and_abandoned):
        assert len(found) == 18
        assert all(ours == theirs for ours, theirs in found)
