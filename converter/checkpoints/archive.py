"""Reads zip archives, and files inside them, from a mapped file."""

from __future__ import annotations

import io
import struct
from typing import Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from converter.tensor import MappedFile

_LOCAL_HEADER = struct.Struct("<26xHH")


class Window(io.RawIOBase):
    """A part of a mapped file, as a file object."""

    def __init__(self, file: MappedFile, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = max(0, min(len(target), self._size - self._position))
        start = self._start + self._position
        target[:count] = self._file.view(start, start + count)
        self._position += count
        return count


def open_archive(file: MappedFile) -> ZipFile:
    return ZipFile(Window(file, 0, len(file.memory)))


def plain_offset(file: MappedFile, member: ZipInfo) -> int | None:
    """Where a member's bytes lie in the archive, or None if they are compressed."""
    if member.compress_type != ZIP_STORED:
        return None
    start = member.header_offset + _LOCAL_HEADER.size
    start += sum(_LOCAL_HEADER.unpack(file.view(member.header_offset, start)))
    if start + member.file_size > len(file.memory):
        raise ValueError("it ends past the end of the file")
    return start
