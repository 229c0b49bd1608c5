"""Payloads held in TensorProto's typed fields, packed or not, and payloads of packed bits."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Literal

from converter.errors import ModelError
from converter.reader.wire import BYTES, FIXED32, FIXED64, VARINT, Data, Field, key, varints
from converter.tensor import (
    DTYPES,
    Array,
    DType,
    MappedFile,
    Piece,
    Shape,
    Stored,
    Streamed,
    Tensor,
    computed,
    ops,
)

_FLOATS, _INT32S, _STRINGS, _INT64S, _DOUBLES, _UINT64S = 4, 5, 6, 7, 10, 11
_FIELD_OF = {
    "float32": _FLOATS,
    "complex64": _FLOATS,
    "float64": _DOUBLES,
    "complex128": _DOUBLES,
    "int64": _INT64S,
    "uint32": _UINT64S,
    "uint64": _UINT64S,
    "string": _STRINGS,
}
RUN_KEYS = frozenset(
    [key(_FLOATS, FIXED32), key(_DOUBLES, FIXED64), *(key(n, VARINT) for n in (_INT32S, _INT64S, _UINT64S))]
)
KEYS = RUN_KEYS | {key(number) for number in (_INT32S, *_FIELD_OF.values())}
# Below this, plain Python is faster than importing numpy.
_SMALL_BYTES = 1024
_VARINT_STEP_BYTES = 1 << 18
_CODES: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}


def read(
    data: Data, file: MappedFile, chunks: Sequence[Field], shape: Shape, dtype: DType, name: str, where: str
) -> Tensor:
    number = _FIELD_OF.get(dtype.name, _INT32S)
    chunks = [chunk for chunk in chunks if chunk[0] >> 3 == number]
    mismatch = partial(_mismatch, where, shape, dtype)
    if number == _STRINGS:
        if len(chunks) != prod(shape):
            raise mismatch()
        return computed(shape, dtype, partial(_strings, file, chunks, where), name)
    if number in (_FLOATS, _DOUBLES):
        return _fixed_width(file, chunks, shape, dtype, name, mismatch)
    if dtype.bits in (2, 4):
        nbytes = (prod(shape) * dtype.bits + 7) // 8
        packed = _variable_width(data, file, chunks, (nbytes,), DTYPES["uint8"], name, mismatch)
        return unpacked(packed, shape, dtype, name)
    return _variable_width(data, file, chunks, shape, dtype, name, mismatch)


def _mismatch(where: str, shape: Shape, dtype: DType) -> ModelError:
    return ModelError(
        f"{where}: the number of values in the file disagrees with the shape {dtype}{list(shape)}"
    )


def unpacked(packed: Tensor, shape: Shape, dtype: DType, name: str) -> Tensor:
    """One byte for each element of a low-bits-first stream."""

    def pieces() -> Iterator[Piece]:
        import numpy as np

        from converter.tensor.kernels.bits import unpack

        remaining, held = prod(shape), b""
        for block in packed.blocks():
            # Three bytes always end on an element boundary.
            held += block
            whole = len(held) - len(held) % 3
            count = min(whole * 8 // dtype.bits, remaining)
            yield partial(unpack, np.frombuffer(held, np.uint8, whole), 0, dtype.bits, count)
            remaining, held = remaining - count, held[whole:]
        if remaining:
            yield partial(unpack, np.frombuffer(held.ljust(3, b"\0"), np.uint8), 0, dtype.bits, remaining)

    return Streamed(shape, dtype, pieces, name)


def _strings(file: MappedFile, chunks: Sequence[Field], where: str) -> Array:
    import numpy as np

    file.watch()
    try:
        return np.array([file.data[start:stop].decode() for _, start, stop in chunks], dtype=object)
    except UnicodeDecodeError as error:
        raise ModelError(f"{where}: a string is not UTF-8") from error


def _fixed_width(
    file: MappedFile,
    chunks: Sequence[Field],
    shape: Shape,
    dtype: DType,
    name: str,
    mismatch: Callable[[], ModelError],
) -> Tensor:
    width = dtype.itemsize // (2 if dtype.is_complex else 1)
    parts: list[Tensor] = []
    for field, start, stop in chunks:
        if field & 7 == BYTES:
            parts.append(Stored((stop - start,), DTYPES["uint8"], file, start))
        else:
            keyed = Stored(((stop - start) // (width + 1), width + 1), DTYPES["uint8"], file, start)
            parts.append(ops.take(keyed, 1, slice(1, None)))
    if sum(part.size for part in parts) != prod(shape) * dtype.itemsize:
        raise mismatch()
    if len(parts) == 1 and isinstance(parts[0], Stored):
        return Stored(shape, dtype, file, parts[0].offset, name)

    def whole_elements() -> Iterator[Piece]:
        held = b""
        for part in parts:
            for block in part.blocks():
                held += block
                whole = len(held) - len(held) % dtype.itemsize
                yield memoryview(held)[:whole]
                held = held[whole:]

    return Streamed(shape, dtype, whole_elements, name)


def _variable_width(
    data: Data,
    file: MappedFile,
    chunks: Sequence[Field],
    shape: Shape,
    dtype: DType,
    name: str,
    mismatch: Callable[[], ModelError],
) -> Tensor:
    count, nbytes = prod(shape), sum(stop - start for _, start, stop in chunks)
    if not count <= nbytes <= 11 * count:
        raise mismatch()
    if nbytes <= _SMALL_BYTES:
        numbers = []
        for field, start, stop in chunks:
            found = varints(data, start, stop)
            numbers += found if field & 7 == BYTES else found[1::2]
        if len(numbers) != count:
            raise mismatch()
        # The low bytes of each number are the element.
        wide = memoryview(struct.pack(f"<{count}Q", *numbers))
        plain = wide.cast(_CODES[dtype.itemsize])[:: 8 // dtype.itemsize].tobytes()
        return Stored(shape, dtype, MappedFile(plain), 0, name)

    def pieces() -> Iterator[Piece]:
        from converter.tensor.kernels import bits

        seen = 0
        for field, start, stop in chunks:
            while start < stop:
                window = file.view(start, min(start + _VARINT_STEP_BYTES, stop))
                used, found = bits.whole_varints(window, keyed=field & 7 != BYTES)
                seen += found
                if not used or seen > count:
                    raise mismatch()
                yield partial(bits.decode_varints, window[:used], dtype.itemsize, keyed=field & 7 != BYTES)
                start += used
        if seen != count:
            raise mismatch()

    return Streamed(shape, dtype, pieces, name)
