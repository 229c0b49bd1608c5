"""Protobuf encodings that are valid, but that the onnx package never writes."""

import struct

from onnx import TensorProto, helper

from tests.support.models import model_bytes

_FIXED = {"float_data": ("<f", 5), "double_data": ("<d", 1)}


def varint(number):
    number &= (1 << 64) - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def encoded(tensor, style):
    """A typed TensorProto as "packed", "unpacked" or "mixed". The last two also pack the dims."""
    if style == "packed":
        return tensor.SerializeToString()
    name = helper.tensor_dtype_to_field(tensor.data_type)
    number = TensorProto.DESCRIPTOR.fields_by_name[name].number
    layout, wire_type = _FIXED.get(name, (None, 0))
    values = [struct.pack(layout, value) if layout else varint(value) for value in getattr(tensor, name)]
    key = varint(number << 3 | wire_type)
    first, last = (len(values) // 3, len(values) // 2) if style == "mixed" else (0, len(values))
    return b"".join(
        [
            field(number, b"".join(values[:first])) if first else b"",
            TensorProto(name=tensor.name, data_type=tensor.data_type).SerializeToString(),
            *(key + value for value in values[first:last]),
            field(1, b"".join(map(varint, tensor.dims))),
            field(number, b"".join(values[last:])) if values[last:] else b"",
        ]
    )


def model_with(*encoded_tensors):
    """A second graph field, which protobuf merges into the first."""
    return model_bytes() + field(7, b"".join(field(5, tensor) for tensor in encoded_tensors))
