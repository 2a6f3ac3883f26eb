"""Two workers on a real, embedded Ray cluster. One test, since each start of Ray takes many seconds."""

import psutil
import pytest

from tests.support.faults import has_ended, wait_until
from tests.support.runs import assert_same_figures, assert_same_steps, figures, step_values, train


@pytest.mark.timeout(1800)  # three starts of the workers, on a machine that may be busy
def test_a_killed_worker_is_replaced_and_a_killed_driver_resumes(new_run, seeded, tmp_path, monkeypatch):
    def order_halt():
        """Late enough for a checkpoint to be complete, and early enough for two to fit in a run."""
        for old in tmp_path.glob("halt.*"):
            old.unlink()
        (tmp_path / "halt").write_text(f"{seeded.randrange(2)} {seeded.randint(7, 15)}")

    def halted_worker():
        (file,) = command.wait_for(lambda: list(tmp_path.glob("halt.*")))
        return psutil.Process(int(file.suffix[1:]))

    monkeypatch.setenv("HALT", str(tmp_path / "halt"))
    exact = {"model.dropout": 0.0}  # dropout follows the number of workers
    run = new_run(model="tests.support.faults:HaltingMPFA", changes=exact | {"cluster.workers": 2})
    order_halt()
    command = run.start()
    worker = halted_worker()
    first_checkpoint = run.checkpoints.newest().step
    order_halt()
    worker.kill()

    halted_worker()
    assert "Restart 1 of 3" in command.output
    assert run.checkpoints.newest().step > first_checkpoint
    everything = command.process.children(recursive=True)
    command.process.kill()
    wait_until(lambda: all(map(has_ended, everything)), lambda: "processes outlive their driver")

    last_checkpoint = run.checkpoints.newest().step
    run.finish()
    alone = new_run(changes=exact).config
    expected, metrics = train(alone), run.folder.metrics()
    assert (metrics["workers"], metrics["resumed_from_step"]) == (2, last_checkpoint)
    assert_same_steps(step_values(run.config), step_values(alone))
    assert_same_figures(figures(metrics), figures(expected))
    assert run.stored_files() == run.used_files()
