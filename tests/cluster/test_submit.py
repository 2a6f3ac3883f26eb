import socket
import textwrap
import time
from pathlib import Path

import pytest

from dytag_dist.api.submitting import cluster_jobs
from dytag_dist.cli import main
from dytag_dist.cli.job_command import understood


@pytest.fixture
def submit(two_nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: main(["submit", "--address", two_nodes.dashboard, *words])


def test_a_job_gets_the_code_and_returns_its_output_and_status(submit, two_nodes, capsys, monkeypatch):
    Path("helper.py").write_text("STATUS = 7")
    Path("notes.txt").write_text("named")
    Path(".env").write_text("PASSWORD=private")
    Path("script.py").write_text(
        "import os, sys, helper\n"
        "print(open('notes.txt').read(), os.path.exists('.env'), os.environ['COLOUR'], sys.argv[1])\n"
        "sys.exit(helper.STATUS * int(os.environ['DYTAG_SUBMITTED']))"
    )
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    options = ["--name", "first", "--include", "notes.txt", "--env", "COLOUR=red"]
    assert submit(*options, "--", "python", "script.py", "$(echo a); b'c") == 7
    output = capsys.readouterr()
    assert output.out.count("named False red $(echo a); b'c\n") == 1
    assert output.err == "Submitted job first\nJob first failed\n"

    assert submit("--name", "first", "--", "true") == 1
    assert "already exists" in capsys.readouterr().err
    assert submit("--logs", "absent") == 1
    assert "does not exist" in capsys.readouterr().err


def test_a_detached_job_is_listed_and_has_time_to_save_when_stopped(submit, two_nodes, tmp_path, capsys):
    script = f"""
        import pathlib, signal, sys, time
        def save(*_):
            time.sleep(3.5)  # Ray alone would allow 3 s.
            sys.exit("saved")
        signal.signal(signal.SIGTERM, save)
        pathlib.Path({str(tmp_path / "ready")!r}).touch()
        time.sleep(300)
    """
    assert submit("--detach", "--", "python", "-c", textwrap.dedent(script)) == 0
    job_id = capsys.readouterr().out.strip()
    while not (tmp_path / "ready").exists():
        assert not cluster_jobs(two_nodes.dashboard).state(job_id).has_ended
        time.sleep(0.2)
    assert submit("--list") == 0
    assert f"{job_id} running" in " ".join(capsys.readouterr().out.split())
    assert submit("--stop", job_id) == 0
    assert submit("--logs", job_id) == 143
    assert "saved" in capsys.readouterr().out.splitlines()


def test_a_path_that_the_cluster_cannot_see_stops_the_job_before_its_work(submit, s3, capsys):
    assert submit("--", "info", f"{s3}/absent") == 1
    assert f"error: on every node: {s3}/absent does not exist" in capsys.readouterr().out


@pytest.mark.parametrize("token", ["wrong", None])
def test_the_token_is_required(submit, token, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token) if token else monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert submit("--list") == 1
    assert "set RAY_AUTH_TOKEN" in capsys.readouterr().err


def test_an_address_that_is_no_dashboard_is_named(two_nodes, s3_server, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", two_nodes.address, s3_server.endpoint):
            assert main(["submit", "--address", address, "--list"]) == 1
            error = capsys.readouterr().err
            assert address in error
            assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--env", "AWS_SECRET_ACCESS_KEY=hunter2-hunter2", "--", "true"], "looks like a secret"),
        (["--env", "PGPASSWORD=hunter2", "--", "true"], "looks like a secret"),
        (["--env", "STORE=s3://me:hunter2@bucket", "--", "true"], "holds credentials"),
        (["--", "echo", "--token=hunter2-hunter2"], "value of HF_TOKEN"),
        (["--", "info", "data/local"], "cannot see data/local"),
        (["--", "generate", "out", "--like", "yelp"], "scratch folder and be lost"),
        (["--", "train", "data.path=s3://bucket/data"], "set run.dir"),
        (["--", "train", "run.dir=/r", "log.tracker=mlflow", "log.uri=mlruns"], "mlruns would go to"),
        (["--", "doctor", "cluster.worker=2"], "did you mean cluster.workers"),
        (["--include", "../outside", "--", "true"], "inside the working directory"),
        (["--", "dytag", "trian"], "not a command"),
        ([], "name a command"),
    ],
)
def test_a_faulty_submission_is_refused_before_it_is_sent(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hunter2-hunter2")
    monkeypatch.setattr("dytag_dist.api.submitting.cluster_jobs", lambda _: pytest.fail("it was sent"))
    assert main(["submit", "--address", "unused", *words]) == 1
    error = capsys.readouterr().err
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("command", "reads", "writes"),
    [
        ("generate /out --like yelp", "", "/out"),
        ("info /data", "/data", ""),
        ("encode /data --encoder /model", "/data /model", ""),
        ("cache warm /data data.encoder=/model", "/data /model", ""),
        ("tune data.path=/data run.dir=/out", "/data", "/out"),
        ("compare compare.datasets=[/a,/b] run.dir=/out", "/a /b", "/out"),
        ("evaluate /run eval.batch_size=5", "/run", ""),
        ("status /run", "/run", ""),
        ("predict /run /queries /out", "/run /queries", "/out"),
        ("recommend /run /queries /out", "/run /queries", "/out"),
        ("embed /run /out", "/run", "/out"),
        ("report /run --out /out", "/run", "/out"),
    ],
)
def test_each_command_declares_its_paths(command, reads, writes):
    job = understood(command.split())
    assert (job.reads, job.writes) == (reads.split(), writes.split())


def test_the_paths_of_a_command_are_found():
    job = understood(["import", "s3://a/*.csv", "s3://b/graph", "--nodes", "/shared/nodes.csv", "--src", "u"])
    assert (job.reads, job.writes) == (["s3://a/*.csv", "/shared/nodes.csv"], ["s3://b/graph"])
