"""Each test runs with $DYTAG_FAULT_REPEATS seeds, which choose the moments of its faults."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from dytag_dist.config import to_yaml
from dytag_dist.runs.checkpoints import Checkpoints, folder_name
from dytag_dist.runs.run_folder import RunFolder
from tests.support.faults import REPEATS, Command
from tests.support.runs import figures, step_values, tiny_config

# Several batches a window, so that checkpoints also hold staged writes.
SETTINGS = {"model.dropout": 0.2, "train.batch_size": 12, "model.window": 30, "train.checkpoint_steps": 3}


class Run:
    """One config, and any number of commands that run it."""

    def __init__(self, dataset, scratch, url=None, model="mpfa", changes=None):
        settings = SETTINGS | ({"train.checkpoint_steps": 11} if url else {})  # the test server is slow
        self.config = tiny_config(dataset, url or scratch / "run", model, settings | (changes or {}))
        self.folder, self.commands = RunFolder(self.config.run.dir), []
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        self.config_file = scratch / "config.yaml"
        self.config_file.write_text(to_yaml(self.config))

    def start(self, moment=None):
        self.commands.append(Command(str(self.config_file), self.folder.location.url, moment))
        return self.commands[-1]

    def finish(self):
        command = self.start()
        assert command.exit_code() == 0, command.output
        return command

    def assert_equals(self, unbroken):
        """To the last bit, and with nothing left over."""
        ours, theirs = self.folder, unbroken.folder
        np.testing.assert_array_equal(step_values(self.config), step_values(unbroken.config))
        assert figures(ours.metrics()) == figures(theirs.metrics())
        assert ours.validations() == theirs.validations()
        assert (
            self.checkpoints.newest().manifest["weights"] == unbroken.checkpoints.newest().manifest["weights"]
        )
        assert [name for name in ours.location.names() if not name.startswith(".")] == theirs.location.names()
        assert self.stored_files() == self.used_files()

    def stored_files(self):
        with self.folder.checkpoints.access() as (fs, path):
            return {name.removeprefix(f"{path}/") for name in fs.find(path)}

    def used_files(self):
        steps = self.checkpoints.steps()
        files = {file["path"] for step in steps for file in self.checkpoints.open(step).files}
        return files | {f"{folder_name(step)}/checkpoint.json" for step in steps}


@dataclass
class Moments:
    random: random.Random
    counts: dict[str, int]

    def draw(self, kind, share=1.0):
        """The last few are left out, since after them there is nothing to interrupt."""
        return kind, self.random.randint(1, int(share * self.counts[kind]) - 2)


@pytest.fixture(scope="package")
def unbroken(small_dataset, tmp_path_factory):
    run = Run(small_dataset, tmp_path_factory.mktemp("unbroken"))
    run.finish()
    return run


@pytest.fixture(params=range(REPEATS))
def seeded(request):
    return random.Random(request.node.name)


@pytest.fixture
def moments(seeded, unbroken):
    return Moments(seeded, unbroken.commands[0].counts())


@pytest.fixture
def new_run(small_dataset, tmp_path_factory):
    runs = []

    def make(url=None, model="mpfa", changes=None):
        runs.append(Run(small_dataset, tmp_path_factory.mktemp("faults"), url, model, changes))
        return runs[-1]

    yield make
    for run in runs:
        for command in run.commands:
            command.close()
