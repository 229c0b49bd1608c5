"""Help shared by the built-in writers."""

from __future__ import annotations

import errno
import io
import os
import re
import sys
from typing import BinaryIO

# Small tensors are gathered into one system call; larger blocks go straight to the file.
_BUFFER_BYTES = 1 << 16
_TWO_CORE_BYTES = 96 << 20


def open_output(path: str, size: int, mode: str = "w+") -> BinaryIO:
    """Open a file that will have at least `size` bytes. Reserving them is faster, and fails early."""
    raw = io.FileIO(path, mode)
    try:
        if hasattr(os, "posix_fallocate") and size > _BUFFER_BYTES:
            os.posix_fallocate(raw.fileno(), 0, size)
            if sys.platform == "linux" and size > _TWO_CORE_BYTES and len(os.sched_getaffinity(0)) > 1:
                from converter.writers.two_cores import TwoCoreFile

                return TwoCoreFile(raw, _BUFFER_BYTES)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raw.close()
            raise
    return io.BufferedWriter(raw, _BUFFER_BYTES)


def percent_escaped(name: str, unsafe: str) -> str:
    """Replace what the pattern `unsafe` matches as a URL would: `/` becomes `%2F`."""
    return re.sub(unsafe, lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
