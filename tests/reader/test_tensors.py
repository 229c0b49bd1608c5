import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import converter
from tests.support import wire
from tests.support.models import (
    NUMERIC_TYPES,
    assert_identical,
    model_bytes,
    random_array,
    sparse_tensor,
    typed_tensor,
)

SHAPES = [(), (0,), (2, 0, 3), (1,), (2,), (3,), (5, 7), (3, 67)]


def read_one(data):
    (tensor,) = converter.load(data).weights.values()
    return tensor.numpy()


@pytest.mark.parametrize("dtype", NUMERIC_TYPES)
def test_raw_data(dtype, rng, any_blocks):
    for shape in SHAPES:
        proto = numpy_helper.from_array(random_array(rng, dtype, shape), "w")
        assert_identical(read_one(model_bytes([proto])), numpy_helper.to_array(proto))


@pytest.mark.parametrize("dtype", NUMERIC_TYPES)
def test_typed_fields_in_every_encoding(dtype, rng, any_blocks):
    for shape in SHAPES:
        proto = typed_tensor(random_array(rng, dtype, shape), "w")
        for style in ("packed", "unpacked", "mixed"):
            data = wire.model_with(wire.encoded(proto, style))
            expected = numpy_helper.to_array(onnx.load_from_string(data).graph.initializer[0])
            assert_identical(read_one(data), expected)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1_100_001), ("int64", 100_001), ("float16", 200_001), ("int4", 400_001)]
)
def test_typed_fields_larger_than_a_block(dtype, size, rng):
    proto = typed_tensor(random_array(rng, dtype, (size,)), "w")
    assert_identical(read_one(model_bytes([proto])), numpy_helper.to_array(proto))


@pytest.mark.parametrize("dtype", sorted({"int4", "float6_e2m3fn"} & NUMERIC_TYPES.keys()))
def test_packed_bits_larger_than_a_block(dtype, rng):
    array = random_array(rng, dtype, (8_500_001,))
    assert_identical(read_one(model_bytes({"w": array})), array)


@pytest.mark.parametrize("strings", ["one", [], [["a", ""], ["é\n", "long" * 99]]])
def test_strings(strings):
    array = np.array(strings, object)
    assert_identical(read_one(model_bytes({"w": array})), array)


def test_plain_data_is_borrowed_without_a_copy():
    array = converter.load(model_bytes({"w": np.ones(4, np.float32)})).weights["w"].borrowed()
    assert not array.flags.owndata and not array.flags.writeable


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16", "int4"])
@pytest.mark.parametrize("count", [0, 1, 40])
def test_sparse_with_either_kind_of_index(dtype, count, rng, any_blocks):
    shape, values = (5, 6, 7), random_array(rng, dtype, (count,))
    places = rng.choice(210, count, replace=False)
    expected = np.zeros(shape, values.dtype)
    expected.ravel()[places] = values
    for indices in (places, np.stack(np.unravel_index(places, shape), axis=1)):
        data = model_bytes(sparse_initializer=[sparse_tensor("w", values, indices, shape)])
        assert_identical(read_one(data), expected)


@pytest.mark.parametrize(
    ("indices", "shape", "cause"),
    [
        ([0, 6], [2, 3], "outside the shape"),
        ([0, -1], [2, 3], "outside the shape"),
        ([[0, 0], [0, 3]], [2, 3], "outside the shape"),
        ([1, 1], [2, 3], "twice"),
        ([1], [2, 3], "do not fit"),
        ([0, 1], [2, -3], "negative"),
        ([0, 1], [1 << 20, 1 << 20], "limit"),
    ],
)
def test_bad_sparse(indices, shape, cause):
    data = model_bytes(sparse_initializer=[sparse_tensor("w", np.ones(2, np.float32), indices, shape)])
    with pytest.raises(converter.ModelError, match=f"'w'.*{cause}"):
        read_one(data)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2], "raw_data": bytes(7)}, "holds 7 bytes.*needs 8"),
        ({"dims": [2], "raw_data": bytes(12)}, "holds 12 bytes"),
        ({"dims": [2]}, "holds 0 bytes"),
        ({"dims": [0], "raw_data": bytes(4)}, "holds 4 bytes"),
        ({"dims": [2], "float_data": [1]}, "disagrees"),
        ({"dims": [2], "int64_data": [1, 2]}, "disagrees"),
        ({"dims": [2], "data_type": 7, "int64_data": [1, 2, 3]}, "disagrees"),
        ({"dims": [2000], "data_type": 7, "int64_data": [300] * 1999}, "disagrees"),
        ({"dims": [2000], "data_type": 7, "int64_data": [300] * 2001}, "disagrees"),
        ({"dims": [1 << 40], "data_type": 7, "int64_data": [1]}, "disagrees"),
        ({"dims": [2], "data_type": 8, "string_data": [b"a"]}, "disagrees"),
        ({"dims": [1], "data_type": 8, "string_data": [b"\xff"]}, "UTF-8"),
        ({"dims": [1], "data_type": 8, "raw_data": b"a"}, "string_data"),
        ({"dims": [-1, -2], "raw_data": bytes(8)}, "negative"),
        ({"dims": [0, -1]}, "negative"),
        ({"dims": [0, 1 << 40, 1 << 40]}, "limit"),
        ({"dims": [1] * 33, "raw_data": bytes(4)}, "rank.*limit of 32"),
        ({"data_type": 99}, "unknown data type 99"),
        ({"data_type": 0}, "unknown data type 0"),
        ({"segment": {"begin": 0, "end": 1}}, "segments"),
    ],
)
def test_bad_tensor(fields, cause):
    with pytest.raises(converter.ModelError, match=f"<bytes>: tensor 'w': .*{cause}"):
        read_one(model_bytes([TensorProto(**{"name": "w", "data_type": 1} | fields)]))


def test_neighbours_that_differ_in_field_order_or_name_length(rng):
    encoded = []
    for index in range(400):
        # These bytes are the keys and lengths of the fields around them.
        payload = bytes(rng.choice([0x4A, 0x42, 0x22, 8, 4, 2], 8).tolist())
        name = str(index).ljust(rng.choice([3, 6, 8, 127, 128, 129]), "J")
        head = [b"\x08\x02", b"\x10\x01"]
        rest = [wire.field(8, name.encode()), wire.field(int(rng.choice([4, 9])), payload)]
        rest += [wire.field(12, b"\x4a\x08" + bytes(8))] * rng.integers(2)
        parts = [*head, *rest]
        kept = 2 if rng.random() < 0.8 else 0
        encoded.append(
            b"".join(parts[:kept] + [parts[kept + at] for at in rng.permutation(len(parts) - kept)])
        )
    data = wire.model_with(*encoded)
    weights = converter.load(data).weights
    for proto in onnx.load_from_string(data).graph.initializer:
        assert_identical(weights[proto.name], numpy_helper.to_array(proto))
