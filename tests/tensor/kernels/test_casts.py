from bisect import bisect_left
from fractions import Fraction

import numpy as np
import pytest

import converter
from converter.tensor import DTYPES, ops
from tests.support.models import NUMERIC_TYPES, assert_identical, bits_of, model_bytes, random_array

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")

HALVES = ["float16", "bfloat16"]
NARROW_FLOATS = [name for name, dtype in NUMERIC_TYPES.items() if "float" in name and dtype.itemsize <= 2]


def cast(array, dtype):
    tensor = converter.load(model_bytes({"w": array})).weights["w"]
    return ops.cast(tensor, DTYPES[dtype]).numpy()


def every_value(name):
    dtype = NUMERIC_TYPES[name]
    return np.arange(1 << bits_of(dtype), dtype=f"u{dtype.itemsize}").view(dtype)


def ladder(name):
    """The finite values from zero up, in the order of their bit patterns."""
    values = every_value(name).astype(np.float64)
    return values[np.isfinite(values) & ~np.signbit(values)]


def assert_same_numbers(actual, expected):
    nans = np.isnan(expected.astype(np.float64))
    assert (np.isnan(actual.astype(np.float64)) == nans).all()
    assert_identical(actual[~nans], expected[~nans])


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", [name for name in NARROW_FLOATS if "e8m0" not in name])
def test_every_tie_and_its_neighbours(source, target):
    """One step of a float64 from a tie is what rounding twice, through float32, gets wrong."""
    steps = ladder(target)
    low, high = steps[:-1], steps[1:]
    ties = ((low + high) / 2).astype(source)
    even = np.where(np.arange(len(low)) % 2, high, low)
    cases = [(ties, even), (np.nextafter(ties, 0), low), (np.nextafter(ties, np.inf), high), (steps, steps)]
    for values, expected in cases:
        for sign in (1, -1):
            assert (cast(sign * values.astype(source), target).astype(np.float64) == sign * expected).all()


@pytest.mark.parametrize("target", HALVES)
def test_random_bit_patterns(target, rng):
    values = random_array(rng, "float32", (1_200_000,))
    values = values[np.isfinite(values.astype(NUMERIC_TYPES[target])) | ~np.isfinite(values)]
    assert_same_numbers(cast(values, target), values.astype(NUMERIC_TYPES[target]))


@pytest.mark.parametrize("target", HALVES)
@pytest.mark.parametrize(
    "bits", [0x7F800001, 0x7F807FFF, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 1 << 31]
)
def test_nan_infinity_and_negative_zero_survive(target, bits):
    for length in (1, 100):
        values = np.zeros(length, np.uint32)
        values[length // 2] = bits
        values = values.view(np.float32)
        assert_same_numbers(cast(values, target), values.astype(NUMERIC_TYPES[target]))


@pytest.mark.parametrize(
    "source", [*NARROW_FLOATS, *sorted({"int4", "uint4", "int2", "uint2"} & NUMERIC_TYPES.keys())]
)
def test_widening_is_exact(source):
    values = every_value(source)
    for target in ("float32", "float64"):
        assert_same_numbers(cast(values, target), values.astype(target))


@pytest.mark.parametrize(("source", "target"), [HALVES, HALVES[::-1]])
def test_between_the_halves(source, target):
    values = every_value(source)
    values = values[~(np.abs(values.astype(np.float32)) > 65504)]
    assert_same_numbers(cast(values, target), values.astype(np.float32).astype(NUMERIC_TYPES[target]))


@pytest.mark.parametrize("source", ["int32", "int64", "uint64"])
def test_large_integers_round_once(source):
    steps = [Fraction(step) for step in ladder("bfloat16")]
    info = np.iinfo(source)
    ties = [(1 << power) + odd * (1 << power - 8) for power in range(20, info.bits - 1) for odd in (1, 3)]
    numbers = [tie + offset for tie in ties for offset in (-1, 0, 1)] + [info.max]

    def nearest(number):
        above = bisect_left(steps, number)
        return steps[min(above - 1, above, key=lambda at: (abs(steps[at] - number), at % 2))]

    for sign in (1, -1) if info.min else (1,):
        found = cast(np.array([sign * number for number in numbers], source), "bfloat16")
        assert found.astype(np.float64).tolist() == [sign * nearest(number) for number in numbers]


def test_the_last_value_that_does_not_overflow():
    assert cast(np.array([np.nextafter(65520, 0)]), "float16")[0] == 65504


@pytest.mark.parametrize(
    ("value", "target"),
    [
        (np.float32(65520), "float16"),
        (np.float32(-65520), "float16"),
        (np.float32(3.4e38), "bfloat16"),
        (np.float64(1e300), "bfloat16"),
        (np.float64(1e39), "float32"),
        (np.int32(70000), "float16"),
        (np.float32(500), "float8_e4m3fn"),
        (np.float32("inf"), "float8_e4m3fn"),
        (np.float32("nan"), "float4_e2m1fn"),
        (np.float32(1.5), "int32"),
        (np.float32("nan"), "int8"),
        (np.float64(2**63), "int64"),
        (np.int64(-1), "uint64"),
        (np.int16(128), "int8"),
        (np.int8(8), "int4"),
        (np.int8(2), "bool"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(value, target, any_blocks):
    values = np.ones(40, value.dtype)
    values[33] = value
    with pytest.raises(converter.ConversionError) as caught:
        cast(values, target)
    assert f"tensor 'w': the value {value:g} " in str(caught.value)


def test_every_pair_of_types():
    for source, source_type in NUMERIC_TYPES.items():
        for target, target_type in NUMERIC_TYPES.items():
            if "complex" in source and "complex" not in target:
                with pytest.raises(ValueError, match="cannot be cast"):
                    cast(np.ones(3, source_type), target)
            else:
                assert_identical(cast(np.ones(3, source_type), target), np.ones(3, target_type))
