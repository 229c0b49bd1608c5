"""Writes the few ONNX messages that a session needs, as bytes.

Importing the onnx package takes as long as a whole port of a ResNet-50. The tests hold these against it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from converter.reader.tensors import ONNX_DTYPES
from converter.reader.wire import FIXED32, VARINT, key, varint
from converter.tensor import DTYPES, Array

FLOAT, INT64, STRING, BOOL = 1, 7, 8, 9
_CODES = {dtype.name: code for code, dtype in ONNX_DTYPES.items()}
_IR_VERSION = 10
# By the field for one tensor, graph or type: the field and the code for a list of them.
_LISTS = {5: (10, 9), 6: (11, 10), 14: (15, 14)}


class Embedded(NamedTuple):
    """An attribute's value that is a message: its field, the code of its type, and its bytes."""

    field: int
    code: int
    data: bytes


def _numbers(field: int, *numbers: int) -> bytes:
    return b"".join(varint(key(field, VARINT)) + varint(int(number)) for number in numbers)


def _parts(field: int, *parts: bytes | str) -> bytes:
    encoded = (part.encode(errors="replace") if isinstance(part, str) else part for part in parts)
    return b"".join(varint(key(field)) + varint(len(data)) + data for data in encoded)


def type_code(dtype: Any) -> int:
    """For one of numpy's types."""
    return STRING if dtype.kind in "OUS" else _CODES[dtype.name]


def tensor(array: Array, name: str = "") -> bytes:
    code = type_code(array.dtype)
    head = _numbers(1, *array.shape) + _numbers(2, code) + _parts(8, name)
    if code == STRING:
        return head + _parts(6, *array.ravel().tolist())
    if (bits := DTYPES[array.dtype.name].bits) >= 8:
        return head + _parts(9, array.tobytes())
    import numpy as np

    stream = np.unpackbits(array.reshape(-1, 1).view(np.uint8), 1, bits, "little")
    return head + _parts(9, np.packbits(stream, bitorder="little").tobytes())


def tensor_type(code: int, shape: Sequence[int] | None = None) -> bytes:
    dims = b"" if shape is None else _parts(2, _parts(1, *(_numbers(1, length) for length in shape)))
    return _parts(1, _numbers(1, code) + dims)


def sequence_type(element: bytes) -> bytes:
    return _parts(4, _parts(1, element))


def optional_type(element: bytes) -> bytes:
    return _parts(9, _parts(1, element))


def value_info(name: str, stated: bytes | None = None) -> bytes:
    return _parts(1, name) + (_parts(2, stated) if stated else b"")


def as_tensor(array: Array) -> Embedded:
    return Embedded(5, 4, tensor(array))


def as_graph(data: bytes) -> Embedded:
    return Embedded(6, 5, data)


def as_type(data: bytes) -> Embedded:
    return Embedded(14, 13, data)


def attribute(name: str, value: Any) -> bytes:
    """`value` is a number, text or an `Embedded`, or a list of one of these."""
    is_list = type(value) in (list, tuple)
    items = value if is_list else [value]
    if isinstance(first := items[0], Embedded):
        field, code = _LISTS[first.field] if is_list else first[:2]
        content = _parts(field, *(item.data for item in items))
    elif all(isinstance(item, Integral) for item in items):
        code, content = 7 if is_list else 2, _numbers(8 if is_list else 3, *items)
    elif all(isinstance(item, Real) for item in items):
        prefix = varint(key(7 if is_list else 2, FIXED32))
        code, content = 6 if is_list else 1, b"".join(prefix + struct.pack("<f", item) for item in items)
    else:
        code, content = 8 if is_list else 3, _parts(9 if is_list else 4, *items)
    return _parts(1, name) + content + _numbers(20, code)


def node(
    op_type: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    name: str = "",
    domain: str = "",
    attributes: Iterable[bytes] = (),
) -> bytes:
    edges = _parts(1, *inputs) + _parts(2, *outputs)
    return edges + _parts(3, name) + _parts(4, op_type) + _parts(5, *attributes) + _parts(7, domain)


def graph(
    nodes: Iterable[bytes],
    inputs: Iterable[bytes],
    outputs: Iterable[bytes],
    initializers: Iterable[bytes] = (),
) -> bytes:
    """Graphs that follow one another read as one."""
    return (
        _parts(1, *nodes)
        + _parts(2, "graph")
        + _parts(5, *initializers)
        + _parts(11, *inputs)
        + _parts(12, *outputs)
    )


def model(main: bytes, opsets: Mapping[str, int]) -> bytes:
    imports = (_parts(1, domain) + _numbers(2, version) for domain, version in opsets.items())
    return _numbers(1, _IR_VERSION) + _parts(7, main) + _parts(8, *imports)
