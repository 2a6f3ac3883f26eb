import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.graph.batches import Schedule, window_starts

times = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=2, max_size=80).map(np.cumsum)
sizes = st.integers(1, 12)


@given(times, sizes)
def test_a_window_closes_after_the_timestamp_that_fills_it(time, size):
    expected = [0]
    for event in range(1, len(time) + 1):
        if event - expected[-1] >= size and (event == len(time) or time[event] > time[event - 1]):
            expected.append(event)
    assert window_starts(time, size).tolist() == expected


@given(times, sizes, sizes, st.booleans())
def test_batches_cover_the_events_evenly_and_never_cross_windows(time, window, size, with_gaps):
    starts = window_starts(time, window)
    events = torch.arange(1, len(time), 2) if with_gaps else range(1, len(time))
    batches = list(Schedule(events, size, starts))
    assert torch.cat([batch.events for batch in batches]).tolist() == list(events)
    for batch in batches:
        assert {starts[starts <= event].max() for event in batch.events.tolist()} == {batch.window}
        siblings = [len(other.events) for other in batches if other.window == batch.window]
        assert max(siblings) - min(siblings) <= 1
        assert len(batch.events) <= 1.5 * size


def test_without_windows_each_batch_is_one():
    assert [(batch.window, len(batch.events)) for batch in Schedule(range(3, 13), 4)] == [
        (3, 4),
        (7, 4),
        (11, 2),
    ]
