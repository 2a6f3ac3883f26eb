import datetime

import numpy as np
import pandas as pd
import pytest

import dytag_dist as dytag
from dytag_dist.config import Config, with_changes
from dytag_dist.data.dataset import Dataset
from dytag_dist.errors import ConfigError
from dytag_dist.graph.splits import cut_periods
from dytag_dist.tasks.periods import with_date_shares
from tests.support.streams import write_stream


def lengths(path, **split):
    dataset = Dataset.open(path)
    config = with_date_shares(with_changes(Config(), {"split": split}), dataset)
    assert with_date_shares(config, dataset) == config
    return [
        len(each) for each in cut_periods(dataset.read("events")["time"].to_numpy(), config.split).values()
    ]


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    """Two events at noon on each day, written with the day first."""
    times = [f"{1 + event // 2:02}/01/2024 12:00" for event in range(62)]
    path = str(tmp_path_factory.mktemp("january") / "data")
    dytag.import_dataset(pd.DataFrame({"src": range(62), "dst": range(100, 162), "time": times}), path)
    return path


def test_each_period_ends_with_its_date(tmp_path):
    time = np.sort(np.random.default_rng(0).integers(500, size=997))
    path = write_stream(tmp_path / "data", time % 5, 5 + time % 7, time)
    for first, second in ((time[0], time[-1] - 1), (123, 130.5), (300, 450)):
        counts = np.diff([0, (time <= first).sum(), (time <= second).sum(), len(time)])
        assert lengths(path, train_until=str(first), validation_until=str(second)) == counts.tolist()


@pytest.mark.parametrize("date", ["10/01/2024 12:00", "2024-01-10T13:00+01:00", datetime.date(2024, 1, 11)])
def test_dates_are_read_as_the_datasets_own_were(date, january):
    assert lengths(january, train_until=date, validation_until="2024-01-20 12:00") == [20, 20, 22]
    assert lengths(january, train_until=date) == [20, 32, 10]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"train_until": "soon"}, "train_until=soon is no time .* like 2024-01-31T12:00:00Z"),
        ({"train_until": "1704900000"}, "is no time in this dataset's format"),
        ({"train_until": " "}, "is no time in this dataset's format"),
        ({"train_until": "2023-12-31"}, "no event until then: the dataset runs from 2024-01-01T12"),
        ({"validation_until": "2024-02-01"}, "leaves no event after"),
        ({"train_until": "2024-01-30"}, "split.validation=0.85 ends it no later .* set both"),
        ({"train_until": "2024-01-20", "validation_until": "2024-01-20 01:00"}, "validation would have no"),
    ],
)
def test_a_wrong_date_is_named(split, message, january):
    with pytest.raises(ConfigError, match=message):
        lengths(january, **split)


def test_a_split_without_dates_is_stored_and_cached_as_it_always_was():
    assert Config().split.model_dump().keys() == {"train", "validation", "withheld_nodes", "seed"}


def test_a_run_keeps_to_its_dates_and_no_later_run_measures_on_its_training(january, tmp_path):
    dates = {"split.train_until": "2024-01-25", "split.validation_until": "2024-01-28"}
    first = {"data.path": january, "run.dir": str(tmp_path / "a"), "train.max_steps": 1, **dates}
    metrics = dytag.train(first).metrics
    assert metrics["periods"]["train"]["last"] == "2024-01-24T12:00:00Z"
    assert dytag.train(first).metrics == metrics
    later = first | {"run.dir": str(tmp_path / "b"), "train.init_from": first["run.dir"]}
    with pytest.raises(ConfigError, match="train_until=2024-01-24 would now measure on"):
        dytag.train(later | {"split.train_until": "2024-01-24"})
    assert dytag.train(later).metrics["periods"] == metrics["periods"]
