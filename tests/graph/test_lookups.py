import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.graph.lookups import places_in, unique

integers = st.lists(st.integers(-5, 40) | st.integers(-(1 << 63), (1 << 63) - 1), max_size=80)


@given(integers, integers)
def test_a_search_finds_what_torch_finds(keys, wanted):
    keys, wanted = (torch.tensor(values, dtype=torch.int64) for values in (sorted(keys), wanted))
    assert torch.equal(places_in(keys, wanted), torch.searchsorted(keys, wanted))


@given(integers, st.sampled_from([torch.int64, torch.float32]))
def test_distinct_values_come_in_the_order_of_their_first_occurrence(values, dtype):
    values = torch.tensor(values * 2, dtype=torch.int64).to(dtype).view(2, len(values)).T
    distinct, index = unique(values)
    assert distinct.tolist() == list(dict.fromkeys(values.flatten().tolist()))
    assert torch.equal(distinct[index], values)


@given(integers)
def test_plain_integers_hash_as_tensors_do(keys):
    assert keyed_integers(*keys) == keyed_integers(*map(torch.tensor, keys))
    assert keyed_integers(*map(np.int64, keys)) == keyed_integers(*keys)
