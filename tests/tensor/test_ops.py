import einops
import numpy as np
import pytest

import converter
from converter.tensor import DTYPES, ops
from converter.tensor.rearrange import rearrange as rearrange_entry
from converter.tensor.steps import stored
from tests.support.models import assert_identical, model_bytes, random_array, typed_tensor


def rearrange(tensor, pattern, sizes):
    return rearrange_entry(stored(tensor), pattern, sizes).tensor


def lazy(array, typed=False):
    return converter.load(model_bytes([typed_tensor(array, "w")] if typed else {"w": array})).weights["w"]


def random_shape_of(rng, size):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [2])))
        size //= shape[-1]
    return [*shape, size]


def random_step(rng, tensor, array):
    """The same operation on a tensor and on its array."""
    if not array.ndim:
        return ops.unsqueeze(tensor, [0]), array[None]
    axis = int(rng.integers(-array.ndim, array.ndim))
    length = array.shape[axis]
    match rng.integers(10):
        case 0 | 1 | 2:
            order = rng.permutation(array.ndim).tolist()
            return ops.transpose(tensor, order), array.transpose(order)
        case 3:
            shape = random_shape_of(rng, array.size)
            return ops.reshape(tensor, shape), array.reshape(shape)
        case 4:
            return ops.flip(tensor, [axis]), np.flip(array, axis)
        case 5:
            start = int(rng.integers(-length - 1, length + 1)) if rng.random() < 0.5 else None
            part = slice(start, None, int(rng.choice([1, 2, 3, -1, -2])))
            return ops.take(tensor, axis, part), array.take(np.arange(length)[part], axis)
        case 6:
            cut, which = int(rng.integers(length + 1)), rng.integers(2)
            return ops.split(tensor, axis, [cut, length - cut])[which], np.split(array, [cut], axis)[which]
        case 7:
            joined = ops.concat([tensor, ops.flip(tensor, [0])], axis)
            return joined, np.concatenate([array, array[::-1]], axis)
        case 8 if array.dtype.name in ("uint8", "int16"):
            return ops.cast(tensor, DTYPES["float32"]), array.astype(np.float32)
        case 8:
            return ops.squeeze(tensor), array.squeeze()
    return ops.unsqueeze(tensor, [axis]), np.expand_dims(array, axis)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128", "bfloat16", "int4"])
def test_random_chains_agree_with_numpy(dtype, rng, any_blocks):
    for _ in range(120):
        array = random_array(rng, dtype, rng.choice([1, 2, 3, 4, 6, 9], rng.integers(5)).tolist())
        tensor = lazy(array, typed=array.dtype.kind in "iu" and rng.random() < 0.3)
        for _ in range(rng.integers(1, 7)):
            tensor, array = random_step(rng, tensor, array)
        assert_identical(tensor, array)
        assert b"".join(tensor.blocks()) == array.tobytes()


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1031, 1543), (1, 0)),
        ((3, 400_001), (1, 0)),
        ((400_001, 3), (1, 0)),
        ((300, 520, 3, 3), (2, 3, 1, 0)),
    ],
)
def test_transposes_larger_than_a_block(shape, order, rng):
    array = random_array(rng, "float32", shape)
    assert_identical(ops.transpose(lazy(array), order), array.transpose(order))


def test_strings_can_be_rearranged():
    array = np.array([["a", "b", "c"], ["d", "e", "f"]], object)
    assert_identical(ops.flip(ops.transpose(lazy(array)), [0]), array.T[::-1])
    assert_identical(ops.concat([lazy(array)] * 2, 0), np.concatenate([array] * 2))


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("o i h w -> (h w i) o", {}),
        ("(a b) ... -> ... b 1 a", {"a": 2}),
        ("o (a i) h w -> (i o) (w a h)", {"a": 2}),
    ],
)
def test_rearrange_agrees_with_einops(pattern, sizes, rng, any_blocks):
    array = random_array(rng, "float32", (6, 4, 3, 5))
    assert_identical(rearrange(lazy(array), pattern, sizes), einops.rearrange(array, pattern, **sizes))


@pytest.mark.parametrize(
    ("operation", "arguments", "cause"),
    [
        (ops.transpose, [[0]], "all 2 axes"),
        (ops.transpose, [[0, -2]], "twice"),
        (ops.reshape, [[4, -1]], "do not fit"),
        (ops.reshape, [[-1, -1]], "not a shape"),
        (ops.reshape, [[-2, -3]], "not a shape"),
        (ops.squeeze, [[0]], "not 1"),
        (ops.unsqueeze, [[3]], "no axis 3"),
        (ops.unsqueeze, [range(31)], "at most 32"),
        (ops.flip, [[-3]], "no axis -3"),
        (ops.split, [1, 2], "does not divide"),
        (ops.split, [1, [4, -1]], "do not add up"),
        (rearrange, ["a b c -> a b c", {}], "3 dims"),
    ],
)
def test_impossible_operations(operation, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        operation(lazy(np.ones((2, 3))), *arguments)


def test_an_empty_tensor_cannot_take_a_shape_that_numpy_refuses():
    with pytest.raises(ValueError, match="do not fit"):
        ops.reshape(lazy(np.ones(0)), [0, 1 << 40, 1 << 40])


def test_concat_needs_equal_types_and_sides():
    first = lazy(np.ones((2, 3)))
    with pytest.raises(ValueError, match="do not join"):
        ops.concat([first, lazy(np.ones((2, 4)))], 0)
    with pytest.raises(ValueError, match="types differ"):
        ops.concat([first, lazy(np.ones((2, 3), np.float32))], 0)


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(5, 690, 3)])
def test_long_rows(rows, rng):
    array = random_array(rng, "float32", (700, 900))
    assert_identical(ops.take(ops.take(lazy(array), 0, rows), 1, slice(3, 803)), array[rows, 3:803])
