import pytest

from tests.support.importing import Importer


@pytest.fixture
def load(tmp_path):
    return Importer(tmp_path)
