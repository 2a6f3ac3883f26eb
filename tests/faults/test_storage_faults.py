"""A store that goes away, fills up, or damages what it holds."""

import os
import resource
from pathlib import Path

import psutil
import pytest


def assert_short_error(command, cause):
    assert command.exit_code() == 1, command.output
    assert "Traceback" not in command.output and "error: cannot use" in command.output, command.output
    assert cause in command.output


def test_a_short_outage_of_s3_is_ridden_out(new_run, moments, unbroken, s3, s3_server):
    run = new_run(f"{s3}/run", changes={"run.max_outage": 600})
    command = run.start(moments.draw("batches"))
    command.frozen()
    s3_server.stop()
    command.process.resume()
    command.wait_for(lambda: "trying for up to 600 s" in command.output)
    s3_server.start()
    assert command.exit_code() == 0, command.output
    assert run.folder.metrics()["resumed_from_step"] is None
    run.assert_equals(unbroken)


def test_a_long_outage_of_s3_is_an_error_and_the_command_resumes(new_run, moments, unbroken, s3, s3_server):
    run = new_run(f"{s3}/run", changes={"run.max_outage": 1})
    command = run.start(moments.draw("batches"))
    command.frozen()
    s3_server.stop()
    command.process.resume()
    assert_short_error(command, s3)
    s3_server.start()
    run.finish()
    run.assert_equals(unbroken)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
@pytest.mark.parametrize("room", ["none", "some"])
def test_a_full_disk_is_an_error_and_the_command_resumes(room, new_run, moments, unbroken):
    run = new_run()
    command = run.start(moments.draw("batches", 0.5))
    command.frozen()
    largest = max(file["bytes"] for file in unbroken.checkpoints.newest().files)
    limit = 0 if room == "none" else moments.random.randrange(largest)
    command.process.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
    command.process.resume()
    assert_short_error(command, "File too large")
    run.finish()
    run.assert_equals(unbroken)


@pytest.mark.parametrize("part", ["checkpoint.json", "weights", "optimizer", "nodes", "records"])
def test_a_truncated_newest_checkpoint_is_passed_over(part, new_run, moments, unbroken):
    run = new_run()
    command = run.start(moments.draw("batches", 0.8))
    command.frozen()
    command.process.terminate()
    command.process.resume()
    command.exit_code()
    step, root = run.checkpoints.newest().step, Path(run.folder.checkpoints.url)
    pattern = f"records/step-{step:09d}-*" if part == "records" else f"step-{step:09d}/{part}*"
    file = moments.random.choice(sorted(root.glob(pattern)))
    os.truncate(file, moments.random.randrange(file.stat().st_size - 1))
    assert f"{file} is missing or damaged" in run.finish().output
    assert (run.folder.metrics()["resumed_from_step"] or 0) < step
    run.assert_equals(unbroken)
