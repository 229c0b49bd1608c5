"""Keeps tensors in a temporary file, so that memory never holds the whole model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import IO

from converter.tensor import BLOCK_BYTES, Array, MappedFile, Piece, Stored, Streamed, Tensor

_MEMORY_BYTES = 32 << 20


class Spool:
    def __init__(self) -> None:
        self._held = self._spooled = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def keep(self, tensor: Tensor) -> Tensor:
        """The same values, worked out now."""
        nbytes = tensor.size * tensor.dtype.itemsize
        if self._held + nbytes <= _MEMORY_BYTES:
            self._held += nbytes
            return Stored(tensor.shape, tensor.dtype, MappedFile(b"".join(tensor.blocks())), 0, tensor.name)
        if self._file is None:
            import tempfile

            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        file, start = self._file, self._spooled
        self._spooled += nbytes
        position = start
        for block in tensor.blocks():
            with self._lock:  # Other tensors may be read from the file meanwhile.
                file.seek(position)
                position += file.write(block)

        def pieces() -> Iterator[Piece]:
            for at in range(0, nbytes, BLOCK_BYTES):
                yield partial(self._read, file, start + at, min(BLOCK_BYTES, nbytes - at))

        return Streamed(tensor.shape, tensor.dtype, pieces, tensor.name)

    def _read(self, file: IO[bytes], start: int, length: int) -> Array:
        import numpy as np

        with self._lock:
            file.seek(start)
            return np.frombuffer(file.read(length), np.uint8)
