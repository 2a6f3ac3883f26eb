import json
import os
import subprocess
import sys

import pytest

from dytag_dist.api.status import status
from dytag_dist.cli import main
from dytag_dist.distributed.control import Control
from dytag_dist.errors import Preempted
from dytag_dist.experiments.tuning.folder import StudyFolder
from dytag_dist.runs.lease import lease
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.storage import Location
from tests.support.runs import tiny_config, train
from tests.support.studies import study_config

WITHOUT_HEAVY_IMPORTS = """
import sys
from dytag_dist.cli import main
assert all(main(["status", folder]) == 0 for folder in sys.argv[1:])
assert not {"torch", "ray", "pandas"} & sys.modules.keys()
"""


class StopsAfterValidating(Control):
    stop = False

    def emit(self, message):
        self.stop |= message["kind"] == "validation"

    def should_stop(self):
        return self.stop


def test_a_run_on_s3_is_starting_running_stopped_and_finished(small_dataset, s3, capsys):
    config = tiny_config(small_dataset, f"{s3}/run")
    run = RunFolder(config.run.dir)
    assert main(["status", config.run.dir]) == 1
    assert "there is no run, study or comparison" in capsys.readouterr().err
    with lease(run.location):
        assert status(config.run.dir)["state"] == "starting"
        with pytest.raises(Preempted):
            train(config, StopsAfterValidating())
        assert status(config.run.dir)["state"] == "running"

    found, last = status(config.run.dir), run.steps()[-1]
    assert (found["state"], found["step"], found["loss"]) == ("stopped", last["step"], last["loss"])
    assert found["best_validation"] == run.validations()[0]
    main(["status", config.run.dir])
    assert f"epoch 2 of up to 2, step {last['step']}" in capsys.readouterr().out

    metrics = train(config)
    main(["status", config.run.dir, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["metrics"]) == ("finished", metrics)


def test_a_dead_or_silent_holder_means_stopped_and_nothing_heavy_is_imported(small_dataset, tmp_path):
    run, study = tmp_path / "run", tmp_path / "study"
    RunFolder(str(run)).begin(tiny_config(small_dataset, run), "fingerprint")
    StudyFolder(str(study)).begin(study_config(small_dataset, study), "fingerprint", 2)
    subprocess.run([sys.executable, "-c", WITHOUT_HEAVY_IMPORTS, run, study], check=True, timeout=300)

    with lease(Location(run)) as held:
        holder = json.loads(held.content)
    (run / ".claim-1").write_text(json.dumps(holder | {"started": -1}))
    assert status(str(run))["state"] == "stopped"
    (run / ".claim-1").write_text(json.dumps(holder | {"machine": "another"}))
    assert status(str(run))["state"] == "running"
    os.utime(run / ".claim-1", (0, 0))
    assert status(str(run))["state"] == "stopped"
