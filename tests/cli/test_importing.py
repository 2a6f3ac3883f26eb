import json
import os
import shlex
import subprocess
import sys

import pytest

from dytag_dist.cli import main
from dytag_dist.storage import Location


def info(capsys, dataset):
    capsys.readouterr()
    assert main(["info", str(dataset), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_import_append_and_info_on_s3(s3, capsys):
    for name, rows in {"in/a.csv": "1,1,5,x", "in/b.csv": "2,1,4,y", "later.csv": "2,2,6,z"}.items():
        Location(f"{s3}/{name}").write_bytes(f"user,item,at,stars\n{rows}\n".encode())
    options = shlex.split("--src user --dst item --time at --label stars --bipartite")
    assert main(["import", *options, f"{s3}/in/*.csv", f"{s3}/data"]) == 0
    assert "1 out of order" in capsys.readouterr().out
    append = ["import", f"{s3}/later.csv", f"{s3}/data", "--append"]
    assert main(append) == 0
    assert main(append) == 1
    assert "since version 2" in capsys.readouterr().err
    expected = {"events": 3, "nodes": 4, "timestamps": 3, "classes": 3, "version": 2}
    assert info(capsys, f"{s3}/data").items() >= expected.items()


AMAZON = "--src reviewerID --dst asin --text summary --text reviewText --label overall"
REAL = {
    "icews14": ((90_730, 7_128, 365, 230), ""),
    "amazon_music/reviews.csv.gz": ((10_261, 2_329, 1_570, 5), f"{AMAZON} --time reviewTime"),
    "amazon_gift_cards/reviews.jsonl.gz": (
        (2_972, 606, 797, 5),
        f"{AMAZON} --time unixReviewTime --text style --nodes amazon_gift_cards/meta.jsonl.gz --node-id asin "
        "--node-text title --node-text description",
    ),
    "movielens/ratings.csv": (
        (100_836, 10_334, 85_043, 0),
        "--src userId --dst movieId --bipartite --nodes movielens/movies.csv --node-id movieId "
        "--node-text title",
    ),
    "stack_beer/events.csv.gz": (
        (5_718, 2_149, 5_718, 2),
        "--src user --dst question --time created --text text --label useful --nodes stack_beer/nodes.csv.gz",
    ),
    "uci": ((59_835, 1_899, 58_911, 1), ""),
    "enron/ml_enron.csv": ((125_235, 184, 22_632, 1), ""),
    "wikipedia/wikipedia.csv": ((157_474, 9_227, 152_757, 2), ""),
    "uslegis": ((60_396, 225, 12, 0), "--columns time,src,dst,weight --features weight --one-node-set"),
}


@pytest.mark.parametrize("source", REAL)
def test_real_data_gives_the_published_counts(real_data, tmp_path, capsys, monkeypatch, source):
    monkeypatch.chdir(real_data)
    counts, options = REAL[source]
    assert main(["import", source, str(tmp_path), *shlex.split(options)]) == 0
    found = info(capsys, tmp_path)
    assert tuple(found[key] for key in ("events", "nodes", "timestamps", "classes")) == counts


@pytest.fixture
def command(tmp_path):
    """An import in a process of its own, with `scratch` as its TMPDIR."""
    (tmp_path / "scratch").mkdir()
    (tmp_path / "events.csv").write_text("src,dst,time\n" + "a,b,1\n" * 1000)

    def start(before="", **options):
        code = f"import os, sys\n{before}\nfrom dytag_dist.cli import main\nsys.exit(main())"
        words = [sys.executable, "-c", code, "import", tmp_path / "events.csv", tmp_path / "dataset"]
        environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
        return subprocess.run(
            words, env=environment, stderr=subprocess.PIPE, text=True, timeout=120, **options
        )

    return start


def test_a_killed_import_leaves_no_scratch_files(command, tmp_path):
    kill = "from dytag_dist.data.writer import DatasetWriter as W; W.add = lambda *_: os.kill(os.getpid(), 9)"
    assert command(kill).returncode == -9
    assert not list((tmp_path / "scratch").iterdir())


def test_no_room_for_scratch_files_is_not_blamed_on_the_input(command, tmp_path):
    done = command("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")
    assert done.stderr.startswith(f"error: no room to work in {tmp_path / 'scratch'} (TMPDIR")


def test_a_name_that_the_terminal_cannot_show(command, tmp_path):
    (tmp_path / "events.csv").write_bytes("src,dst,time,é\na,b,1,x\n".encode())
    done = command("sys.stdout.reconfigure(encoding='ascii')", stdout=subprocess.PIPE)
    assert done.returncode == 0
    assert r"columns not used: '\xe9'" in done.stdout


def test_a_reader_that_leaves_early_gets_no_traceback(command, tmp_path, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    done = command(stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")
    assert info(capsys, tmp_path / "dataset")["events"] == 1000
