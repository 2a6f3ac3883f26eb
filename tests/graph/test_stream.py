import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.index import TemporalIndex, node_keys
from dytag_dist.graph.queries import Queries, Questions
from dytag_dist.graph.stream import Stream
from dytag_dist.graph.timescale import TimeScale

nodes = st.integers(0, 5)
streams = st.lists(st.tuples(nodes, nodes, st.integers(0, 2)), min_size=1, max_size=40)
NANOSECONDS = 1_700_000_000_000_000_001


def stream_of(events):
    src, dst, steps = np.array(events).T.copy()
    index = TemporalIndex(torch.from_numpy(node_keys(src, dst, np.arange(len(src)))), len(src))
    columns = (torch.from_numpy(column) for column in (src, dst, NANOSECONDS + steps.cumsum()))
    return Stream(*columns, index, TimeScale(1.0, 100.0))


def earlier_events(stream, node, time):
    rows = zip(stream.src.tolist(), stream.dst.tolist(), stream.time.tolist(), strict=True)
    return [
        (event, u + v - node, time - t) for event, (u, v, t) in enumerate(rows) if node in (u, v) and t < time
    ]


def slots(history):
    mask = history.mask[0]
    return list(
        zip(
            *(part[0][mask].tolist() for part in (history.events, history.neighbors, history.gaps)),
            strict=True,
        )
    )


@given(streams, st.integers(-1, 7), st.integers(0, 50), st.integers(0, 6))
def test_histories_equal_a_scan_to_the_nanosecond(events, node, offset, count):
    stream, query = stream_of(events), (torch.tensor([node]), torch.tensor([NANOSECONDS + offset]))
    earlier = earlier_events(stream, node, NANOSECONDS + offset)
    assert slots(stream.latest(*query, count)) == earlier[::-1][:count]
    assert set(slots(stream.uniform(*query, 1000, 0))) == set(earlier)


def test_keyed_integers_are_splitmix64_and_uniform():
    assert keyed_integers(0).item() == 0xE220A8397B1DCDAF & (2**63 - 1)
    counts = (keyed_integers(3, 1, torch.arange(70_000)) % 7).bincount()
    assert counts.min() > 9600


@pytest.mark.parametrize("factor", [1000, 10**9, 0.001])
def test_gaps_ignore_the_time_unit(factor):
    seconds = 1_700_000_000 + np.random.default_rng(0).integers(50, size=200).cumsum()
    gaps = []
    for times in (seconds, seconds * factor):
        scale = TimeScale.of(times)
        gaps.append((scale.span, scale.gaps(torch.from_numpy(times[1:]), torch.from_numpy(times[:-1]))))
    torch.testing.assert_close(*gaps, rtol=1e-5, atol=1e-5)


@given(st.lists(st.tuples(nodes, nodes, nodes, st.integers(0, 3)), min_size=1), st.booleans())
def test_queries_give_back_their_pairs(rows, share_columns):
    table = torch.tensor(rows)
    src, candidates, times = table[:, 0], table[:, 1:3], table[:, 3]
    queries = Queries.asking(Questions.of(src, candidates), times, share_columns=share_columns)
    for ends, expected in ((queries.src, src[:, None].expand(-1, 2)), (queries.dst, candidates)):
        assert torch.equal(queries.nodes[ends.queries], expected)
        assert torch.equal(queries.times[ends.queries], times[:, None].expand(-1, 2))
    assert queries.counts.sum() == 4 * len(rows)
    if share_columns:
        assert len(queries.nodes) == len({(node, row[3]) for row in rows for node in row[:3]})
