"""An uncompressed zip64 archive, written front to back.

zipfile cannot be given a faster CRC, and it seeks twice for each member: together, half of an npz's time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from struct import Struct, pack
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

MAX_FIELD_BYTES = 0xFFFF

_LOCAL_HEADER = Struct("<14s3I2H")
_LOCAL_ZIP64 = Struct("<2H2Q")
_CENTRAL_HEADER = Struct("<16s3I3H4x2I")
_CENTRAL_ZIP64 = Struct("<2H3Q")
_END_ZIP64 = Struct("<4sQ2H2I4Q")
_END_LOCATOR = Struct("<4sIQI")
_END = Struct("<4s4H2IH")
_SEE_ZIP64 = 0xFFFF_FFFF
_VERSION = 45
# The version needed, UTF-8 names, no compression, and midnight on 1 January 1980.
_COMMON = pack("<5H", _VERSION, 0x800, 0, 0, 0x21)
_MADE_ON_UNIX = bytes([_VERSION, 3])
_LOCAL_START, _CENTRAL_START = b"PK\3\4" + _COMMON, b"PK\1\2" + _MADE_ON_UNIX + _COMMON
_REGULAR_FILE = 0o100644 << 16
_SMALL_BYTES = 1 << 14
# The checksum brings a step into the cache, and the write finds it there.
_STEP_BYTES = 4 << 20


class ZipStream:
    def __init__(self, file: BinaryIO, member_comments: Sequence[bytes]) -> None:
        self._file = file
        self._comments = iter(member_comments)
        self._directory: list[bytes] = []
        self._offset = 0

    def add(self, name: str, prefix: bytes, nbytes: int, blocks: Iterable[bytes | memoryview]) -> None:
        """Add a member that holds `prefix`, and then `nbytes` from `blocks`."""
        file, encoded, start = self._file, name.encode(), self._offset
        stated = size = len(prefix) + nbytes
        length, extra = len(encoded), b""
        if nbytes <= _SMALL_BYTES:
            for block in blocks:
                prefix += block
        elif size >= _SEE_ZIP64:
            stated, extra = _SEE_ZIP64, _LOCAL_ZIP64.pack(1, 16, size, size)
        crc = crc32(prefix)
        header = _LOCAL_HEADER.pack(_LOCAL_START, crc, stated, stated, length, len(extra)) + encoded + extra
        file.write(header + prefix)
        self._offset = start + len(header) + size
        if nbytes > _SMALL_BYTES:
            crc = self._write_checksummed(blocks, crc, start + len(_LOCAL_START))
        if size >= _SEE_ZIP64 or start >= _SEE_ZIP64:
            stated, start, extra = _SEE_ZIP64, _SEE_ZIP64, _CENTRAL_ZIP64.pack(1, 24, size, size, start)
        comment = next(self._comments, b"")
        header = _CENTRAL_HEADER.pack(
            _CENTRAL_START, crc, stated, stated, length, len(extra), len(comment), _REGULAR_FILE, start
        )
        self._directory.append(header + encoded + extra + comment)

    def _write_checksummed(self, blocks: Iterable[bytes | memoryview], crc: int, crc_offset: int) -> int:
        file = self._file
        for block in blocks:
            for at in range(0, len(block), _STEP_BYTES):
                step = block[at : at + _STEP_BYTES]
                crc = crc32(step, crc)
                file.write(step)
        file.seek(crc_offset)
        file.write(crc.to_bytes(4, "little"))
        file.seek(self._offset)
        return crc

    def finish(self, comment: bytes) -> None:
        count, start, directory = len(self._directory), self._offset, b"".join(self._directory)
        size = len(directory)
        self._file.write(directory)
        if count >= 0xFFFF or start + size >= _SEE_ZIP64:
            self._file.write(
                _END_ZIP64.pack(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
            )
            self._file.write(_END_LOCATOR.pack(b"PK\6\7", 0, start + size, 1))
            count, size, start = 0xFFFF, _SEE_ZIP64, _SEE_ZIP64
        self._file.write(_END.pack(b"PK\5\6", 0, 0, count, count, size, start, len(comment)) + comment)
