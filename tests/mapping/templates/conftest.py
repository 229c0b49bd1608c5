import pytest

from tests.support.ports import Port


@pytest.fixture
def port(tmp_path):
    return Port(tmp_path)
