"""NumPy's .npz, read without numpy and never through pickle."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

from converter.checkpoints.archive import open_archive, plain_offset
from converter.checkpoints.checkpoint import Checkpoint, checked_shape, damage_named, is_text_table
from converter.errors import ModelError
from converter.tensor import (
    BLOCK_BYTES,
    DTYPES,
    Array,
    DType,
    MappedFile,
    Piece,
    Stored,
    Streamed,
    Tensor,
    ops,
)

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
# MLX stores bfloat16 as two opaque bytes.
_SPECIAL = {"b1": "bool", "V2": "bfloat16"}
_LONGEST_HEADER = 10_000


def read(path: str, file: MappedFile) -> Checkpoint:
    checkpoint = Checkpoint(path, "npz")
    with damage_named(path, "the zip archive"):
        archive = open_archive(file)
    for member in archive.infolist():
        if member.is_dir():
            continue
        name = member.filename.removesuffix(".npy")
        with damage_named(path, f"tensor {name!r}"):
            checkpoint.tensors[name] = _tensor(path, file, archive, member, name)
    # Other tools may put any text in the comments.
    with suppress(ValueError, RecursionError):
        metadata = json.loads(archive.comment + b"".join(member.comment for member in archive.infolist()))
        checkpoint.metadata = metadata if is_text_table(metadata) else {}
    return checkpoint


def _tensor(path: str, file: MappedFile, archive: ZipFile, member: ZipInfo, name: str) -> Tensor:
    with archive.open(member) as stream:
        header = _header(stream)
        header_bytes = stream.tell()
    code, fortran = header["descr"], header["fortran_order"]
    if (found := _element_type(str(code))) is None:
        what = "pickled objects, which are never loaded" if code == "|O" else f"the unsupported type {code!r}"
        raise ModelError(f"{path}: tensor {name!r} holds {what}")
    dtype, itemsize = found
    shape = checked_shape(header["shape"], name)[:: -1 if fortran else 1]
    if (stored := member.file_size - header_bytes) != (needed := prod(shape) * itemsize):
        raise ValueError(f"it has {stored:,} bytes, and needs {needed:,}")
    as_is = not dtype.is_string and code[0] != ">"

    def pieces() -> Iterator[Piece]:
        if not itemsize:
            raise ValueError("its strings have no length")
        step = max(1, BLOCK_BYTES // itemsize) * itemsize
        with archive.open(member) as stream:
            stream.read(header_bytes)
            for start in range(0, needed, step):
                block = stream.read(step)
                if len(block) != min(step, needed - start):
                    raise ValueError("it ends early")
                yield memoryview(block) if as_is else partial(_native, block, code, dtype)

    def checked_pieces() -> Iterator[Piece]:
        with damage_named(path, f"tensor {name!r}"):
            yield from pieces()

    tensor: Tensor
    if as_is and (offset := plain_offset(file, member)) is not None:
        tensor = Stored(shape, dtype, file, offset + header_bytes, name)
    else:
        tensor = Streamed(shape, dtype, checked_pieces, name)
    return ops.transpose(tensor) if fortran else tensor


def _header(stream: IO[bytes]) -> Any:
    start = stream.read(8)
    if not start.startswith(b"\x93NUMPY"):
        raise ValueError("it is not a .npy array")
    length = int.from_bytes(stream.read(2 if start[6] == 1 else 4), "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"its header is longer than {_LONGEST_HEADER:,} bytes")
    return _literal(stream.read(length))


@lru_cache(maxsize=1024)
def _literal(text: bytes) -> Any:
    return ast.literal_eval(text.decode("latin-1").strip())


def _element_type(code: str) -> tuple[DType, int] | None:
    """The dtype for a numpy type code, and the bytes that one element takes in the file."""
    if not (match := re.fullmatch(r"[<>|=]([a-zA-Z])([0-9]+)", code)):
        return None
    kind, size = match[1], int(match[2])
    if kind in "US":
        return DTYPES["string"], size * (4 if kind == "U" else 1)
    dtype = DTYPES.get(_SPECIAL.get(code[1:]) or f"{_KINDS.get(kind)}{8 * size}")
    return (dtype, size) if dtype else None


def _native(block: bytes, code: str, dtype: DType) -> Array:
    import numpy as np

    data = np.frombuffer(block, code.replace("V", "u"))
    if data.dtype.kind == "S":
        data = np.char.decode(data, "utf-8", "backslashreplace")
    return data.astype(dtype.storage)
