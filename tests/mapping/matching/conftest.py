import pytest

from tests.zoo.small import Port


@pytest.fixture
def port(tmp_path):
    return Port(tmp_path)
