"""TensorProto to a lazy tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable
from math import prod
from typing import TypeAlias

from converter.errors import ModelError
from converter.reader import typed_fields
from converter.reader.external import ExternalData
from converter.reader.wire import VARINT, Field, Message, fields, key, signed, text, varint, varints
from converter.tensor import DTYPES, DType, MappedFile, Shape, Stored, Streamed, Tensor
from converter.tensor.base import MAX_ELEMENTS, MAX_RANK

_TYPE_NAMES = """float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"""
ONNX_DTYPES = {code: DTYPES[name] for code, name in enumerate(_TYPE_NAMES.split(), start=1)}

_DIM, _PACKED_DIMS, _TYPE, _SEGMENT = key(1, VARINT), key(1), key(2, VARINT), key(3)
_FLOATS, _NAME, _RAW, _LOCATION = key(4), key(8), key(9), key(14, VARINT)
# The dimensions and the type.
_HEAD = re.compile(rb"(?:\x08[\x80-\xff]{0,8}+[\x00-\x7f]){0,%d}+\x10[\x00-\x7f]" % MAX_RANK)
# What a head implies: the shape, the type, the payload's size, and how raw_data and float_data would start.
_Form: TypeAlias = tuple[Shape, DType, int, bytes, bytes | None]
# Sparse tensors may expand to this, or to a multiple of the file's size if that is more.
_SPARSE_BYTES, _SPARSE_RATIO = 2 << 30, 1000


class TensorReader:
    """Reads the tensors of one model file, and checks each payload's size against its shape."""

    def __init__(self, file: MappedFile, label: str, external: ExternalData) -> None:
        self.data = file.data
        self.label = label
        self.file = file
        self._external = external
        self._sparse_limit = max(_SPARSE_BYTES, _SPARSE_RATIO * len(file.data))
        self._sparse_bytes = 0
        self._forms: dict[bytes, _Form] = {}

    def dense(self, start: int, stop: int, known_as: str = "") -> Tensor:
        return self.all_dense([(0, start, stop)], known_as)[0]

    def all_dense(self, run: Iterable[Field], known_as: str = "") -> list[Tensor]:
        """Nearly every tensor is a head, a short name and raw data; or a head, floats and a short name."""
        data, file, tensors = self.data, self.file, []
        head, head_size = None, 0
        for _, start, stop in run:
            if data[start : start + head_size] != head:
                found = _HEAD.match(data, start, stop)
                if not (found and (form := self._forms.get(found[0]) or self._form(found[0]))):
                    tensors.append(self._read(start, stop, known_as))
                    continue
                head, head_size = found[0], found.end() - start
                shape, dtype, nbytes, raw_key, floats_key = form
            first, offset = start + head_size, stop - nbytes
            last = offset - len(raw_key)
            if last >= first and data[last:offset] != raw_key:
                offset = first + len(raw_key)
                first, last = offset + nbytes, stop if data[first:offset] == floats_key else 0
            length = last - first - 2
            if length == -2 or (0 <= length < 0x80 and data[first + 1] == length and data[first] == _NAME):
                name = known_as or data[first + 2 : last].decode("utf-8", "backslashreplace")
                tensors.append(Stored(shape, dtype, file, offset, name))
            else:
                tensors.append(self._read(start, stop, known_as))
        return tensors

    def _form(self, head: bytes) -> _Form | None:
        *dims, code = varints(head, 0, len(head))[1::2]
        dtype, size = ONNX_DTYPES.get(code), prod(dims)
        if dtype is None or dtype.bits < 8 or not 0 < size < MAX_ELEMENTS:
            return None
        length = varint(size * dtype.itemsize)
        floats_key = varint(_FLOATS) + length if dtype.name == "float32" else None
        form = self._forms[head] = (
            tuple(dims),
            dtype,
            size * dtype.itemsize,
            varint(_RAW) + length,
            floats_key,
        )
        return form

    def _read(self, start: int, stop: int, known_as: str) -> Tensor:
        data = self.data
        dims: list[int] = []
        typed = []
        name = ""
        code = raw_start = raw_stop = is_external = 0
        for field, first, last in fields(data, start, stop, typed_fields.RUN_KEYS):
            if field == _DIM:
                dims.append(first)
            elif field == _TYPE:
                code = first
            elif field == _NAME:
                name = text(data, first, last)
            elif field == _RAW:
                raw_start, raw_stop = first, last
            elif field in typed_fields.KEYS:
                typed.append((field, first, last))
            elif field == _PACKED_DIMS:
                dims += varints(data, first, last)
            elif field == _LOCATION:
                is_external = first
            elif field == _SEGMENT:
                name = known_as or Message(data, start, stop).text(8)
                raise self._error(name, "it is stored in segments, which no runtime reads")
        name = known_as or name
        dtype = ONNX_DTYPES.get(code)
        if dtype is None:
            raise self._error(name, f"unknown data type {signed(code)}")
        shape = tuple(dims)
        size: int = prod(shape) if len(shape) <= MAX_RANK else 0
        if not 0 < size < MAX_ELEMENTS:
            self._check_shape(name, shape)
        nbytes = (size * dtype.bits + 7) // 8
        if is_external and dtype.bits:
            entries = Message(data, start, stop).properties(13)
            return _from_bytes(shape, dtype, *self._external.locate(name, entries, nbytes), name)
        if typed and raw_start == raw_stop:
            where = f"{self.label}: tensor {name!r}"
            return typed_fields.read(data, self.file, typed, shape, dtype, name, where)
        if raw_stop - raw_start != nbytes or (dtype.is_string and size):
            held = f"the file holds {raw_stop - raw_start:,} bytes"
            needed = f"{nbytes:,}" if dtype.bits else "string_data"
            raise self._error(name, f"{held}, but the shape {dtype}{list(shape)} needs {needed}")
        if dtype.bits >= 8:
            return Stored(shape, dtype, self.file, raw_start, name)
        return _from_bytes(shape, dtype, self.file, raw_start, name)

    def sparse(self, start: int, stop: int, known_as: str = "") -> Tensor:
        message = Message(self.data, start, stop)
        shape = tuple(message.integers(3))
        if not message.spans(1):
            raise self._error(known_as, "it is sparse, but has no values")
        values = self.dense(*message.spans(1)[-1], known_as)
        name = values.name
        self._check_shape(name, shape)
        self._sparse_bytes += prod(shape) * max(values.dtype.itemsize, 1)
        if self._sparse_bytes > self._sparse_limit:
            limit = f"the limit of {self._sparse_limit:,} bytes"
            raise self._error(name, f"with shape {list(shape)}, sparse tensors would expand past {limit}")
        indices = self.dense(*message.spans(2)[-1], name) if message.spans(2) else None
        fitting = (values.size,), (values.size, len(shape))
        fits = indices is not None and indices.shape in fitting and indices.dtype.is_integer
        if values.dtype.is_string or (values.size and not fits):
            raise self._error(
                name, f"its sparse indices do not fit its values, {values.dtype}[{values.size}]"
            )
        from converter.reader.sparse import densify

        return densify(shape, values, indices, f"{self.label}: tensor {name!r}")

    def _check_shape(self, name: str, dims: Shape) -> None:
        if len(dims) > MAX_RANK:
            raise self._error(name, f"its rank, {len(dims):,}, is past the limit of {MAX_RANK}")
        shape = [length if length < 0 else signed(length) for length in dims]
        if min(shape, default=0) < 0:
            raise self._error(name, f"its shape {shape} has a negative dimension")
        if prod(length or 1 for length in shape) >= MAX_ELEMENTS:
            raise self._error(name, f"its shape {shape} is past the limit of 2^56 elements")

    def _error(self, name: str, cause: str) -> ModelError:
        return ModelError(f"{self.label}: tensor {name!r}: {cause}")


def _from_bytes(shape: Shape, dtype: DType, file: MappedFile, offset: int, name: str) -> Tensor:
    if dtype.is_string:
        return Streamed(shape, dtype, tuple, name)
    if dtype.bits >= 8:
        return Stored(shape, dtype, file, offset, name)
    packed = Stored(((prod(shape) * dtype.bits + 7) // 8,), DTYPES["uint8"], file, offset)
    return typed_fields.unpacked(packed, shape, dtype, name)
