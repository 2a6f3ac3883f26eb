"""Every model's first steps, as release 0.1.0 took them."""

import json

import numpy as np
import pytest

from dytag_dist.models.registry import MODELS
from tests.release import commands
from tests.support.runs import assert_same_steps

KNOWN_GOOD = json.loads((commands.HERE / "losses.json").read_text())


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("known") / "numbers")
    commands.import_events(commands.events(0, 240), folder, text=())
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_losses_and_gradient_norms_are_the_known_good_ones(model, dataset, tmp_path):
    found = commands.first_steps(model, dataset, str(tmp_path / "run"))
    assert_same_steps(np.array(found), np.array(KNOWN_GOOD[model]))
