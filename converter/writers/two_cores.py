"""Copies from a mapped file with two cores, on Linux.

The kernel lets only one `write` into a file at a time, but it fills a mapping of that file alongside.
One thread does each, and whichever is free takes the next block.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from converter.interrupts import Duty, start_thread

# Faults the pages in, and reports a full disk as an error and not as SIGBUS. Linux has it from 5.14.
_MADV_POPULATE_WRITE = 23
_LIBC = ctypes.CDLL(None)
_SMALLEST_BLOCK_BYTES = 1 << 19
_MOST_WAITING = 3


class TwoCoreFile(io.BufferedWriter):
    """The file must already have its full size, and no byte may be written twice in large blocks."""

    def __init__(self, raw: io.FileIO, buffer_size: int) -> None:
        super().__init__(raw, buffer_size)
        self._waiting: SimpleQueue[tuple[memoryview, int] | None] = SimpleQueue()
        # Holds one item for each block that may still wait.
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(_MOST_WAITING):
            self._room.put(None)
        self._can_map = True
        self._error: OSError | None = None
        self._threads: list[Thread] = []
        self._closing = Duty(self._finish)

    def write(self, block: Any) -> int:
        # Computed blocks keep the other core busy already.
        if len(block) < _SMALLEST_BLOCK_BYTES or not isinstance(getattr(block, "obj", None), mmap.mmap):
            return super().write(block)
        if self._error:
            raise self._error
        offset = self.seek(len(block), os.SEEK_CUR) - len(block)
        if not (self._room.empty() and self._fill_mapping(block, offset)):
            if not self._threads:
                start_thread(self._write_waiting, self._threads)
            self._room.get()
            self._waiting.put((block, offset))
        return len(block)

    def close(self) -> None:
        self._closing.do()

    def _finish(self) -> None:
        try:
            self._waiting.put(None)
            for thread in self._threads:
                thread.join()
        finally:
            super().close()
        error, self._error = self._error, None
        if error:
            raise error

    def _fill_mapping(self, block: memoryview, offset: int) -> bool:
        """False where that does not work. Then `write` takes over, and reports any real fault."""
        if self._can_map:
            lead = offset % mmap.ALLOCATIONGRANULARITY
            with (
                suppress(OSError, ValueError),
                mmap.mmap(self.fileno(), lead + len(block), offset=offset - lead) as pages,
            ):
                if _populate(pages):
                    pages[lead:] = block
                    return True
        self._can_map = False
        return False

    def _write_waiting(self) -> None:
        while job := self._waiting.get():
            block, offset = job
            try:
                while block:
                    written = os.pwrite(self.fileno(), block, offset)
                    block, offset = block[written:], offset + written
            except OSError as error:
                self._error = error
            self._room.put(None)


def _populate(pages: mmap.mmap) -> bool:
    """Through ctypes, because `mmap.madvise` would hold the GIL, and so stall the other thread."""
    # No name may hold the buffer: a traceback would keep it, and the mapping could then not be closed.
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    return not _LIBC.madvise(start, ctypes.c_size_t(len(pages)), _MADV_POPULATE_WRITE)
