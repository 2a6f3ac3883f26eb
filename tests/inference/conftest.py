from functools import cache

import pytest

from tests.support.inference import events_frame, import_events, short_run


@pytest.fixture(scope="session")
def events():
    return events_frame()


@pytest.fixture(scope="session")
def dataset(events, tmp_path_factory):
    return import_events(events, tmp_path_factory.mktemp("inference") / "dataset")


@pytest.fixture(scope="session")
def run_of(dataset, tmp_path_factory):
    return cache(lambda model: short_run(dataset, tmp_path_factory.mktemp("run"), model))
