import pandas as pd
import pytest

import dytag_dist as dytag
from dytag_dist.distributed.control import Control
from dytag_dist.experiments.reporting import examples
from dytag_dist.runs.checkpoints import best_checkpoint
from dytag_dist.runs.run_folder import RunFolder
from tests.support.runs import tiny_config, train


def section(config):
    return examples.example_section(config, best_checkpoint(RunFolder(config.run.dir)), Control())


@pytest.mark.parametrize("model", ["moment", "tgn"])
def test_a_list_is_what_recommend_gives(model, tmp_path):
    events = pd.DataFrame(
        [(f"user {n % 7}", f"item {n * n % 41}", n) for n in range(300)], columns=["src", "dst", "time"]
    )
    dytag.import_dataset(events, str(tmp_path / "data"))
    train(config := tiny_config(tmp_path / "data", tmp_path / "run", model, {"train.max_steps": 5}))
    tables = section(config).tables
    assert len(tables) == 4
    for table in tables:
        source, time = table.title.removeprefix("For ").split(", at ")
        query = pd.DataFrame({"src": [source], "time": [int(time)]})
        expected = list(dytag.load_run(config.run.dir).recommend(query, top=21)["dst"])
        earlier = events[(events.src == source) & (events.time < int(time))].dst[::-1][:10]
        assert [row[1] for row in table.rows] == list(earlier)
        assert [row[3] for row in table.rows] == expected[:10]
        true = events.dst[int(time)]
        assert table.notes == [
            f"The true destination stood at place {expected.index(true) + 1} of 21: {true}"
        ]


def test_a_slow_model_scores_only_some_and_says_so(small_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_SECONDS", 0)
    monkeypatch.setattr(examples, "_BLOCK", 12)
    monkeypatch.setattr(examples, "_REPLAYED_EVENTS", 21)
    train(config := tiny_config(small_dataset, tmp_path, "mpfa", {"train.max_steps": 1}))
    found = section(config)
    notes = found.tables[0].notes
    assert "only the 21 events before" in found.note
    assert " of 12: " in notes[0] and "only the simple rules' favourites" in notes[1]
