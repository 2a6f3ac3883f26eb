"""A command that is killed or told to stop; the same command then ends where an unbroken one does."""

import signal

import pytest


def interrupt(run, moment, number):
    command = run.start(moment)
    steps = command.frozen()
    command.process.send_signal(number)
    if number != signal.SIGKILL:
        command.process.resume()
    return command, command.exit_code(), steps


@pytest.mark.parametrize("kind", ["batches", "files"])
@pytest.mark.parametrize("_round", range(2))
def test_a_kill_at_any_batch_or_within_any_write(kind, _round, new_run, moments, unbroken):
    run = new_run()
    assert interrupt(run, moments.draw(kind), signal.SIGKILL)[1] == -signal.SIGKILL
    run.finish()
    run.assert_equals(unbroken)
    assert run.folder.location.names() == unbroken.folder.location.names(), "the dead lease remains"


def test_kills_in_a_row_also_while_resuming(new_run, moments, unbroken):
    run = new_run()
    for moment in (moments.draw("files", 0.3), moments.draw("files", 0.05), moments.draw("batches", 0.3)):
        interrupt(run, moment, signal.SIGKILL)
    run.finish()
    run.assert_equals(unbroken)


def test_a_kill_with_the_run_on_s3(new_run, moments, unbroken, s3):
    run = new_run(f"{s3}/run")
    interrupt(run, moments.draw("batches"), signal.SIGKILL)
    run.finish()
    run.assert_equals(unbroken)


def test_sigterm_loses_no_step(new_run, moments, unbroken):
    run = new_run()
    command, code, steps = interrupt(run, moments.draw("batches"), signal.SIGTERM)
    assert code == 1 and "error: stopped on request" in command.output, command.output
    assert run.checkpoints.newest().step == len(run.folder.steps()) >= steps
    run.finish()
    run.assert_equals(unbroken)


@pytest.mark.parametrize("kind", ["batches", "files"])
def test_ctrl_c(kind, new_run, moments, unbroken):
    run = new_run()
    command, code, _ = interrupt(run, moments.draw(kind, 0.9), signal.SIGINT)
    assert code == 130 and "Traceback" not in command.output, command.output
    run.finish()
    run.assert_equals(unbroken)


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_second_command_is_refused_and_does_no_harm(store, new_run, moments, unbroken, request):
    run = new_run(f"{request.getfixturevalue('s3')}/run" if store == "s3" else None)
    first = run.start(moments.draw("batches"))
    first.frozen()
    second = run.start()
    assert second.exit_code() == 1 and f"is in use by process {first.process.pid}" in second.output
    first.process.resume()
    assert first.exit_code() == 0, first.output
    run.assert_equals(unbroken)


def test_commands_started_together(new_run, seeded, unbroken):
    run = new_run()
    commands = [run.start(("files", 1)) for _ in range(3)]  # each has seen the folder free
    for command in commands:
        command.frozen()
    for command in seeded.sample(commands, len(commands)):
        command.process.resume()
    assert min(command.exit_code() for command in commands) == 0
    for command in commands:
        refused = "is in use by" in command.output or "already finished" in command.output
        assert refused or command.counts()["steps"] == unbroken.folder.metrics()["steps"], command.output
    assert sum(command.counts()["steps"] > 0 for command in commands) == 1
    run.assert_equals(unbroken)
