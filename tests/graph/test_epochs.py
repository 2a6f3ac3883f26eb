"""The order in which training meets its events."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.errors import ConfigError
from tests.support.runs import open_workspace, tiny_config, train


def batches(dataset, changes, epoch=0):
    workspace = open_workspace(tiny_config(dataset, "unused", "moment", changes))
    return [batch.events for batch in workspace.epochs().batches(epoch, 0)]


@given(
    size=st.integers(1, 200),
    start=st.floats(0, 0.999),
    epoch=st.integers(0, 5),
    withheld=st.sampled_from([0, 0.2]),
)
def test_a_shuffled_epoch_has_each_event_once(size, start, epoch, withheld, small_dataset):
    changes = {"train": {"batch_size": size, "start_fraction": start}, "split.withheld_nodes": withheld}
    plain, shuffled = (batches(small_dataset, changes | {"train.shuffle": on}, epoch) for on in (False, True))
    assert list(map(len, shuffled)) == list(map(len, plain))
    assert torch.equal(torch.cat(shuffled).sort().values, torch.cat(plain))


def test_a_shuffled_batch_spans_the_period_and_changes_with_the_epoch(small_dataset):
    first, second = (batches(small_dataset, {"train.shuffle": True}, epoch) for epoch in (0, 1))
    total = sum(map(len, first))
    assert all(len((4 * batch // total).unique()) == 4 for batch in first[:-1])
    assert not torch.equal(first[0], second[0])


def test_node_memory_refuses_to_be_shuffled(small_dataset, tmp_path):
    with pytest.raises(ConfigError, match="needs time order"):
        train(tiny_config(small_dataset, tmp_path, "tgn", {"train.shuffle": True}))
