import numpy as np
import pytest
import torch

from dytag_dist.config.data import CacheConfig, DataConfig
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.loading import load_graph, open_data
from dytag_dist.errors import DataError
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.negatives import PastPairs, Rivals, uniform_negatives


@pytest.fixture(scope="module")
def cache():
    return MachineCache(CacheConfig())


@pytest.fixture(scope="module")
def graph(small_dataset, cache):
    return load_graph(open_data(DataConfig(path=small_dataset)), cache)


def pairs_of(graph, chosen):
    return list(zip(graph.src[chosen].tolist(), graph.dst[chosen].tolist(), strict=True))


def test_uniform_negatives_cover_the_pool_evenly_but_for_the_true_destination():
    pool = torch.tensor([2, 3, 7, 9])
    for true in pool.tolist():
        drawn = uniform_negatives(pool, torch.arange(6), torch.full((6,), true))
        assert sorted(drawn.tolist()) == sorted(2 * [node for node in pool.tolist() if node != true])
    with pytest.raises(DataError, match="same destination"):
        uniform_negatives(pool[:1], torch.arange(1), pool[:1])


@pytest.mark.parametrize("since", [0, 150])
def test_past_pairs_are_exactly_the_earlier_pairs_absent_now_each_once(graph, cache, since):
    sampler, empty = PastPairs(graph, cache), 0
    for event in range(since, graph.events):
        now = graph.time[event]
        barred = pairs_of(graph, graph.time == now) + pairs_of(graph, slice(since))
        expected = sorted(set(pairs_of(graph, graph.time < now)) - set(barred))
        draws = 1000 + torch.arange(max(1, len(expected)))
        earlier = sampler.draw(torch.full_like(draws, event), draws, since).numpy()
        assert sorted(pairs_of(graph, earlier[earlier >= 0])) == expected
        assert (graph.time[earlier[earlier >= 0]] < now).all()
        empty += not expected
    assert 0 < empty < 20


@pytest.mark.parametrize("count", [5, 28, 100])
def test_rivals_are_distinct_and_never_linked_to_the_source_at_that_time(graph, cache, count):
    events, pool = torch.arange(graph.events), torch.from_numpy(np.unique(graph.dst))
    drawn = Rivals(graph, pool, 0, cache).draw(events, keyed_integers(events), count)
    for event, row in enumerate(drawn):
        linked = graph.dst[(graph.time == graph.time[event]) & (graph.src == graph.src[event])]
        allowed, rivals = set(pool.tolist()) - set(linked.tolist()), row[row >= 0].tolist()
        assert set(rivals) <= allowed
        assert len(set(rivals)) == len(rivals) == min(count, len(allowed))


def test_every_allowed_rival_is_equally_likely(graph, cache):
    pool, draws = torch.from_numpy(np.unique(graph.dst)), keyed_integers(torch.arange(4000))
    counts = Rivals(graph, pool, 0, cache).draw(torch.full_like(draws, 200), draws, 20).flatten().bincount()
    shares = counts[counts > 0] / len(draws)
    assert len(shares) > 20
    np.testing.assert_allclose(shares, 20 / len(shares), atol=0.03)
