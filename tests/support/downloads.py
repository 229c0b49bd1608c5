"""Files from the Hugging Face Hub, for tests that are skipped if it is out of reach."""

import pytest

import converter
from converter import hub


def downloaded(address):
    try:
        return hub.download(hub.parse(address))
    except converter.WeightportError as error:
        pytest.skip(str(error))
