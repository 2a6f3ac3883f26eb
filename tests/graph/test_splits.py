import numpy as np
import pytest

from dytag_dist.config.evaluation import SplitConfig
from dytag_dist.errors import DataError
from dytag_dist.graph.splits import TRAINING, cut_periods
from tests.support.runs import open_workspace, tiny_config
from tests.support.streams import random_events


@pytest.mark.parametrize("seed", range(5))
def test_periods_end_at_the_time_quantiles(seed):
    time = random_events(events=101 + seed, timestamps=40, seed=seed)[2]
    periods = cut_periods(time, SplitConfig())
    first, second = np.quantile(time, [0.7, 0.85])
    assert periods["train"] == range((time <= first).sum())
    assert periods["validation"] == range((time <= first).sum(), (time <= second).sum())
    assert periods["test"].stop == len(time)


def test_an_empty_split_is_named():
    with pytest.raises(DataError, match=r"validation split is empty.* 2 distinct times"):
        cut_periods(np.array([1] * 9 + [2]), SplitConfig())


def test_strict_withholds_nothing(small_dataset, tmp_path):
    splits = open_workspace(tiny_config(small_dataset, tmp_path)).splits
    assert splits.train_events.tolist() == list(splits.periods["train"])


def test_withheld_nodes_are_in_neither_training_nor_its_history(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, changes={"protocol": "published"}))
    splits, stream, end = workspace.splits, workspace.train_stream, workspace.splits.periods["train"].stop
    early, late = (
        {*stream.src[part].tolist(), *stream.dst[part].tolist()} for part in (slice(end), slice(end, None))
    )
    trained = {*stream.src[splits.train_events].tolist(), *stream.dst[splits.train_events].tolist()}
    assert trained == set((splits.first_seen == TRAINING).nonzero()[:, 0].tolist())
    assert len((early - trained) & late) >= 3  # a tenth of the nodes
    history = stream.latest(stream.src[:end], stream.time[:end], 50)
    assert set(history.events[history.mask].tolist()) <= set(splits.train_events.tolist())
