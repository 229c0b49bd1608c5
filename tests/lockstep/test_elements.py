"""Seeded properties of the helpers that move elements."""

from math import prod

import numpy as np
import pytest

from converter.lockstep.fingerprints import fingerprint
from converter.lockstep.permutations import find_permutation, signatures
from converter.lockstep.picking import gathered, picked
from converter.tensor import steps


def random_view(array, rng):
    for _ in range(rng.integers(1, 4)):
        array = array.transpose(rng.permutation(array.ndim))
        start, step = rng.integers(max(len(array) - 1, 1)), rng.choice([1, 1, 2, -1])
        array = array[start:][::step]
    return np.broadcast_to(array, (rng.integers(1, 3), *array.shape))


@pytest.mark.parametrize("seed", range(150))
def test_any_view_is_spelled_as_steps(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, rng.integers(1, 5)))
    source = rng.standard_normal(shape, np.float32)
    places = random_view(np.arange(prod(shape)).reshape(shape), rng)
    assert np.array_equal(gathered(steps.from_array(source), places).tensor.numpy(), source.ravel()[places])


@pytest.mark.parametrize("seed", range(40))
def test_any_indices_are_picked(seed):
    rng = np.random.default_rng(seed)
    run, source = rng.integers(1, 5), rng.standard_normal((2, 120, 3), np.float32)
    indices = (rng.integers(120 // run, size=(rng.integers(1, 60), 1)) * run + np.arange(run)).ravel()
    assert np.array_equal(picked(steps.from_array(source), 1, indices).tensor.numpy(), source[:, indices])


def test_a_transposed_map_needs_no_list_of_indices():
    places = np.arange(4 * 6 * 5).reshape(4, 6, 5).transpose(1, 2, 0).ravel()
    entry = picked(steps.from_array(np.zeros((3, 120), np.float32)), 1, places)
    assert [step.op for step in entry.history[1:]] == ["reshape", "transpose", "reshape"]


@pytest.mark.parametrize("seed", range(20))
def test_a_permutation_is_read_from_the_values(seed):
    rng = np.random.default_rng(seed)
    theirs = rng.standard_normal((1, 8 * 9), np.float32)
    silenced = theirs.clip(0)
    for values, places in ((theirs, rng.permutation(72)), (silenced, np.arange(72).reshape(8, 9).T.ravel())):
        found = find_permutation(signatures(values[:, places], [1]), signatures(values, [1]), 1e-5)
        assert np.array_equal(found, places)
    shuffled = signatures(silenced[:, rng.permutation(72)], [1])
    assert find_permutation(shuffled, signatures(silenced, [1]), 1e-5) is None


def test_a_fingerprint_ignores_order_and_sees_values(rng):
    array = rng.standard_normal((64, 64, 64), np.float32)
    assert fingerprint(array).distance(fingerprint(array.T.copy())) < 1e-5
    assert fingerprint(array).distance(fingerprint(rng.standard_normal(array.shape, np.float32))) > 1e-3
