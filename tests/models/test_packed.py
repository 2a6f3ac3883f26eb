from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.models.layers.packed import PackedSequences

SLOTS = 6
tokens = st.tuples(st.integers(0, 2), st.integers(0, 3))


@given(st.lists(st.lists(tokens, max_size=SLOTS), min_size=1, max_size=30))
def test_each_sequence_lies_whole_in_one_row_with_each_token_once(sequences):
    sequences = [sorted(sequence, key=lambda token: token[1]) for sequence in sequences]
    parts = torch.tensor([sequence + [(-1, -1)] * (SLOTS - len(sequence)) for sequence in sequences])
    packed = PackedSequences.of(*parts.unbind(2), parts[..., 0] >= 0)
    for number, sequence in enumerate(sequences):
        own = (packed.sequences == number) & (packed.shares > 0)
        shares = {token: count / len(sequence) for token, count in Counter(sequence).items()}
        assert list(map(tuple, packed.tokens[own].tolist())) == list(shares)
        assert packed.shares[own].tolist() == pytest.approx(list(shares.values()))
        rows, slots = own.nonzero().T
        assert len(rows.unique()) <= 1
        assert (slots - packed.starts[own]).tolist() == list(range(len(shares)))
    assert ((packed.shares > 0).sum(1) <= SLOTS // 2).sum() <= 1  # two such rows would fit in one
