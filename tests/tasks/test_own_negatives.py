import numpy as np
import pandas as pd
import pytest

import dytag_dist as dytag
from dytag_dist.config import with_changes
from dytag_dist.errors import ConfigError, DataError, RunError
from dytag_dist.storage import Location
from tests.support.runs import open_workspace, tiny_config

ROWS = "src,dst,time\nu0,i1,0\nu0,i2,60\nu1,i2,100\nu1,i3,9999\n"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    users, items = np.random.default_rng(0).integers([[4], [8]], size=(2, 200))
    events = pd.DataFrame(
        {"src": [f"u{n}" for n in users], "dst": [f"i{n}" for n in items], "time": range(200)}
    )
    dytag.import_dataset(events, folder := tmp_path_factory.mktemp("negatives") / "data")
    return folder


@pytest.fixture
def configure(dataset, tmp_path):
    def make(negatives, changes=None):
        settings = {"train.max_steps": 2, "train.negatives": str(negatives), **(changes or {})}
        return tiny_config(dataset, tmp_path / "run", changes=settings)

    return make


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("rank", ["destination", "source"])
def test_an_event_draws_from_its_askers_rows_so_far(rank, timed, configure, tmp_path):
    (file := tmp_path / "rows.csv").write_text(ROWS)
    rows = pd.read_csv(file)
    rows[["src", "dst", "time"][: 2 + timed]].to_csv(file, index=False)
    workspace = open_workspace(configure(file, {"task.rank": rank, "train.negative_count": 200}))
    ids, events = np.array(workspace.data.dataset.read("nodes", ["id"])["id"]), workspace.splits.train_events
    asked = workspace.task.training_candidates(events, 0)
    asking, ranked = ("dst", "src") if rank == "source" else ("src", "dst")
    everyone, from_file = {each for each in ids if each[0] == rows[ranked][0][0]}, 0
    for time, (asker,), (true, *false) in zip(
        events.tolist(), ids[asked.askers], ids[asked.candidates], strict=True
    ):
        own = {*rows.loc[(rows[asking] == asker) & (rows["time"] * timed <= time), ranked]}
        assert {*false} == (own if own and true not in own else everyone - {true})
        from_file += {*false} == own
    assert from_file > 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("src,dst\nu0,i1\nu9,i1\n", "line 3.*'u9' is no source"),
        ("src,dst\nu0,u1\n", "'u1' is no destination"),
        ("src,dst,time\nu0,i1,5\nu0,i2,\n", "no value"),
        ("src,other\nu0,i1\n", "name it dst"),
        ("src,dst\n", "holds no negatives"),
    ],
)
def test_a_bad_file_is_refused(content, message, configure, tmp_path):
    (file := tmp_path / "rows.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        configure(file)


def test_an_unknown_word_is_refused(configure):
    with pytest.raises(ConfigError, match="'hard' is neither a file nor one of random, historical, mixed"):
        configure("hard")


def test_a_run_notices_a_changed_file_and_once_finished_needs_none(configure, tmp_path):
    (file := tmp_path / "rows.csv").write_text(ROWS)
    run = dytag.train(configure(file))
    pd.read_csv(file)[::-1].to_csv(file, index=False)
    assert dytag.train(configure(file, {"train.max_steps": 3})).metrics["resumed_from_step"] == 2
    file.write_text(ROWS + "u2,i2,5\n")
    with pytest.raises(RunError, match=r"train\.negatives was"):
        dytag.train(configure(file, {"train.max_steps": 4}))
    with pytest.raises(DataError, match="has changed"):  # from its stored config
        dytag.train(with_changes(run.config, {"train.max_steps": 4}))
    file.unlink()
    run = dytag.load_run(run.path, {"cache.dir": str(tmp_path / "empty")})
    assert run.evaluate()["test"] == run.metrics["test"]
    assert len(run.predict(pd.DataFrame({"src": ["u0"], "dst": ["i0"], "time": [200]}))) == 1
    assert dytag.train(configure(file, {"train.max_steps": 3})).metrics == run.metrics


def test_workers_read_the_file_by_its_url(configure, s3):
    Location(f"{s3}/rows.csv").write_bytes(ROWS.encode())
    run = dytag.train(configure(f"{s3}/rows.csv"))
    assert run.config.train.negatives.startswith(f"{s3}/rows.csv#sha256=") and run.metrics["steps"] == 2
