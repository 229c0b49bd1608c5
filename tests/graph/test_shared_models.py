"""Third-party files give the same outputs as float graphs."""

import numpy as np
import pytest

import converter
from tests.graph.running import after, before, graph_of
from tests.support.models import SHARED_MODELS

STATED = {"sr": np.int64(16000), "state": np.zeros((2, 1, 128))}
# onnxruntime does not run it as it is.
TOO_OLD = "cntk24_mnist"


def feed_for(path):
    random, feed = np.random.default_rng(0), {}
    for value in converter.load(path).inputs:
        length = 512 if "silero" in path.stem else 96 if len(value.shape) > 2 else 5
        length = 0 if "past" in value.name else length
        shape = [
            n if isinstance(n, int) and n > 0 else length if axis else 1 for axis, n in enumerate(value.shape)
        ]
        made = (
            random.random(shape)
            if value.dtype.is_float
            else random.integers(1, 3, shape) ** ("mask" not in value.name)
        )
        feed[value.name] = np.asarray(STATED.get(value.name, made), value.dtype.name)
    return feed


@pytest.mark.parametrize("path", SHARED_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_same_outputs(path):
    feed = feed_for(path)
    found = after(path, feed)
    if path.stem == TOO_OLD:
        assert found[0].shape == (1, 10)
        return
    tolerance = 1e-4 if graph_of(path).is_exact else 0.08
    for result, expected in zip(found, before(path, feed), strict=True):
        np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max(initial=0.1))
