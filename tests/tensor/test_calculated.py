import numpy as np
import pytest

from converter.tensor import ops, rescaled
from tests.support.models import assert_identical
from tests.tensor.test_ops import lazy, random_step


def random_operand(rng, shape):
    """Of any shape that broadcasts to this one."""
    lengths = [length if rng.random() < 0.6 else 1 for length in shape[rng.integers(len(shape) + 1) :]]
    return rng.integers(-9, 9, lengths).astype(rng.choice(["float16", "float32", "int8"]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_arithmetic_between_rearrangements_agrees_with_numpy(dtype, rng, any_blocks):
    for _ in range(150):
        # Small integers keep every step exact, wherever a step rounds.
        array = rng.integers(-3, 3, rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5))).astype(dtype)
        tensor = lazy(array)
        for formula in rng.choice([np.add, np.multiply, np.subtract], 2):
            operand = random_operand(rng, array.shape)
            tensor = ops.calculate(formula, tensor, lazy(operand))
            array = np.asarray(formula(array.astype("float64"), operand)).astype(dtype)
            order = rng.permutation(array.ndim).tolist()
            tensor, array = rescaled.transpose(tensor, order), array.transpose(order)
            for _ in range(rng.integers(3)):
                tensor, array = random_step(rng, tensor, array)
        assert_identical(tensor, array)


def test_both_sides_may_be_spread(rng, any_blocks):
    column, row = rng.random((7, 1), "float32"), rng.random(9, "float32")
    assert_identical(ops.calculate(np.add, lazy(column), lazy(row)), column + row)


def test_a_row_of_arithmetic_rounds_once(rng, any_blocks):
    array = rng.random((9, 8)).astype("float16")
    tensor = ops.transpose(ops.calculate(lambda data: data / 3, lazy(array)))
    assert_identical(ops.calculate(lambda data: data * 3, tensor), array.T)


def test_reductions_agree_with_numpy(rng, any_blocks):
    for _ in range(100):
        array = rng.integers(-9, 9, rng.choice([1, 2, 5, 13], rng.integers(1, 4))).astype("float32")
        axes = tuple(axis for axis in range(array.ndim) if rng.random() < 0.5)
        assert_identical(ops.total(lazy(array), axes), array.sum(axes, keepdims=True))
        assert_identical(ops.norm(lazy(array), axes), np.sqrt((array**2).sum(axes, keepdims=True)))


def test_equality_sees_the_last_element(rng, any_blocks):
    array = rng.random((9, 8), "float32")
    other = array.T.copy()
    assert ops.are_equal(lazy(array), ops.transpose(lazy(other)))
    assert not ops.are_equal(lazy(array), lazy(other))
    other[-1, -1] += 1
    assert not ops.are_equal(lazy(array), ops.transpose(lazy(other)))
