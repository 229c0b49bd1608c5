"""Tensors that lie in a file as plain bytes."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterable
from math import prod
from typing import IO

from converter.errors import ModelError
from converter.tensor.base import BLOCK_BYTES, Array, Shape, Tensor
from converter.tensor.dtypes import DType
from converter.tensor.origins import Origin, check_watched

RESIDENT_BYTES = 48 << 20
# Reading one byte can bring this much into memory: the kernel maps whole huge pages.
PAGE_RUN_BYTES = 2 << 20
# Reading a file of this size whole is quicker than preparing to map it.
_READ_WHOLE_BYTES = 1 << 20


class _Residency:
    """Mapped pages count as the process's memory, so they are given back as reading moves on."""

    def __init__(self) -> None:
        self.touched = 0
        self.maps: set[weakref.ref[mmap.mmap]] = set()

    def release(self) -> None:
        self.touched = 0
        for reference in self.maps.copy():
            if (mapping := reference()) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)
        check_watched()  # A long run need not reach its end to learn that an input has changed.


_residency = _Residency()


def regular_file_size(path: str) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise ModelError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if not stat.S_ISREG(status.st_mode):
        found = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise ModelError(f"{path}: this is {found}, not a regular file")
    return status.st_size


def _mapping(descriptor: int, size: int, origin: Origin) -> mmap.mmap:
    if sys.platform == "win32":  # There, handles are plentiful, and a mapped file cannot shrink.
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    from converter.tensor.pages import map_pages

    mapping = map_pages(descriptor, size, origin)
    # A callback written in Python would swallow a Ctrl-C that landed in it.
    _residency.maps.add(weakref.ref(mapping, _residency.maps.discard))
    return mapping


class MappedFile:
    """A read-only file, or bytes, that keeps few of its pages resident however much is read.

    It stays mapped for as long as a tensor or an array refers to it, and holds no descriptor.
    """

    _position = 0
    origin: Origin | None = None

    def __init__(self, data: mmap.mmap | bytes, origin: Origin | None = None) -> None:
        self.data = data
        self.memory = memoryview(data)
        self.origin = origin

    @staticmethod
    def open(path: str) -> MappedFile:
        regular_file_size(path)
        try:
            with open(path, "rb", buffering=0) as file:
                return MappedFile.of(file, path)
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from error

    @staticmethod
    def of(file: IO[bytes], path: str) -> MappedFile:
        """`file` must be at its start, and may be closed afterwards."""
        status = os.fstat(file.fileno())
        origin, size = Origin(path, status), status.st_size
        data = file.read() if size <= _READ_WHOLE_BYTES else _mapping(file.fileno(), size, origin)
        origin.watch()
        return MappedFile(data, origin)

    def watch(self) -> None:
        """Raises if the file has changed, now or at the end of the `Watch` that this is called in."""
        if self.origin:
            self.origin.watch()

    def view(self, start: int, stop: int) -> memoryview:
        memory = self.memory
        if self.origin:
            self.origin.watch()
        # Small tensors in file order are counted together, once they add up.
        if start < self._position or stop - self._position >= PAGE_RUN_BYTES:
            self.will_read(start, stop)
        return memory[start:stop]

    def will_read(self, start: int, stop: int) -> None:
        jump = abs(start - self._position)
        self._position = stop
        self.touch(stop - start + (jump if jump < PAGE_RUN_BYTES else PAGE_RUN_BYTES))

    @staticmethod
    def touch(nbytes: int) -> None:
        """Count bytes about to be read. Views stay valid when their pages are given back."""
        if _residency.touched > RESIDENT_BYTES:
            _residency.release()
        _residency.touched += nbytes


class Stored(Tensor):
    """C-ordered little-endian data at an offset in a file."""

    __slots__ = ("file", "offset")

    def __init__(self, shape: Shape, dtype: DType, file: MappedFile, offset: int, name: str = "") -> None:
        # No call to Tensor.__init__: a model can have a hundred thousand of these.
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.size = prod(shape)
        self.file = file
        self.offset = offset

    def pieces(self) -> Iterable[memoryview]:
        start = self.offset
        stop = start + self.size * self.dtype.itemsize
        if stop - start <= BLOCK_BYTES:
            return (self.file.view(start, stop),)
        return (self.file.view(at, min(at + BLOCK_BYTES, stop)) for at in range(start, stop, BLOCK_BYTES))

    def raw(self) -> Array:
        self.file.will_read(self.offset, self.offset + self.size * self.dtype.itemsize)
        return self.untracked()

    def untracked(self) -> Array:
        """The array, for a caller that reports what it reads to `MappedFile.touch` itself."""
        import numpy as np

        memory = self.file.memory
        self.file.watch()
        return np.frombuffer(memory, self.dtype.storage, self.size, self.offset).reshape(self.shape)
