import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from dytag_dist.api.training import train
from dytag_dist.distributed.control import Control
from dytag_dist.errors import ConfigError, RunError, StorageError
from dytag_dist.runs import lease as leases
from dytag_dist.runs.guarded import Guard, GuardedLocation
from dytag_dist.runs.lease import lease
from dytag_dist.storage import Location
from dytag_dist.training.worker import train_job
from tests.support.runs import tiny_config


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 300)


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return Location(tmp_path if request.param == "disk" else request.getfixturevalue("s3")) / "runs" / "a"


def silence(monkeypatch):
    """From here on holders give no sign of life, as on a machine that is cut off."""
    monkeypatch.setattr(leases, "_beat_until", lambda held, done: None)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.2)


def test_a_holder_that_beats_is_not_displaced(folder):
    with lease(folder) as held:
        with pytest.raises(RunError, match="is in use by process"), lease(folder):
            pass
        assert pickle.loads(pickle.dumps(held)).is_held()
    assert folder.names() == []


def test_of_many_at_once_one_wins(folder):
    starters = 6
    ready, all_tried = threading.Barrier(starters), threading.Barrier(starters)

    def start(_):
        ready.wait(300)
        with ExitStack() as stack:
            stack.callback(all_tried.wait, 300)
            try:
                winner.enter_context(lease(folder))
            except RunError:
                return False
            return True

    with ExitStack() as winner, ThreadPoolExecutor(starters) as pool:
        assert sum(pool.map(start, range(starters))) == 1


def test_a_silent_holder_is_displaced_and_can_no_longer_write(folder, monkeypatch):
    silence(monkeypatch)
    with lease(folder) as old:
        theirs = GuardedLocation(folder.url, Guard(old, 0)) / "file"
        theirs.write_bytes(b"before")
        with lease(folder) as new:
            for change in (lambda: theirs.write_bytes(b"after"), theirs.remove):
                with pytest.raises(RunError, match="took the folder over"):
                    change()
            assert new.is_held() and theirs.read_bytes() == b"before"


def test_a_lease_does_not_come_back_with_its_number(folder):
    with lease(folder) as old:
        pass
    with lease(folder) as new:
        assert new.number == old.number and not old.is_held()


def test_a_displaced_holder_leaves_its_successor_alone(folder):
    with ExitStack() as first:
        old = first.enter_context(lease(folder))
        (folder / f".claim-{old.number}").remove()
        with lease(folder) as new:
            first.close()
            assert new.is_held()


@pytest.mark.parametrize("left", [b"", b'{"pid": 1, "host": "gone", "machine": "another"}'])
def test_what_a_dead_machine_left_is_cleared(left, folder, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.2)
    (folder / ".claim-9").write_bytes(left)
    (folder / ".claim-beat").write_bytes(b"last")
    with lease(folder) as held:
        assert held.number == 10
    assert folder.names() == []


def test_a_job_whose_folder_was_taken_over_writes_nothing_more(small_dataset, tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    class TakeOver(Control):
        seen = None

        def should_stop(self):
            if self.seen is None:
                successor.enter_context(lease(Location(tmp_path)))
                self.seen = contents()
            return False

    silence(monkeypatch)
    config, control = tiny_config(small_dataset, tmp_path, "mpfa"), TakeOver()
    with lease(Location(tmp_path)) as held, ExitStack() as successor:
        with pytest.raises(RunError, match="took the folder over"):
            train_job(config, control, held)
        assert contents() == control.seen


def test_a_start_that_fails_leaves_nothing(small_dataset, tmp_path):
    changes = {"train.groups": 500, "cluster.workers": 500}
    config = tiny_config(small_dataset, tmp_path / "runs" / "a", "mpfa", changes)
    alone = config.cluster.model_copy(update={"workers": 1})
    with pytest.raises(ConfigError), lease(Location(config.run.dir)) as held:
        train_job(config.model_copy(update={"cluster": alone}), Control(), held)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_was_there_stays(tmp_path):
    with lease(Location(tmp_path)):
        pass
    assert tmp_path.is_dir()


def test_a_file_in_place_of_the_folder_is_a_short_error(small_dataset, tmp_path):
    Path(tmp_path / "notes").write_text("mine")
    with pytest.raises(StorageError, match="notes"):
        train(tiny_config(small_dataset, tmp_path / "notes"))
    assert Path(tmp_path / "notes").read_text() == "mine"
