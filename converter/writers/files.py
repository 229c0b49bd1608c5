"""Help shared by the built-in writers."""

from __future__ import annotations

import errno
import os
import re
from typing import BinaryIO

# Small tensors are gathered into one system call; larger blocks go straight to the file.
_BUFFER_BYTES = 1 << 16


def open_output(path: str, size: int, mode: str = "wb") -> BinaryIO:
    """Open a file that will have at least `size` bytes. Reserving them is faster, and fails early."""
    file: BinaryIO = open(path, mode, buffering=_BUFFER_BYTES)  # type: ignore[assignment]  # noqa: SIM115
    if hasattr(os, "posix_fallocate") and size > _BUFFER_BYTES:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                file.close()
                raise
    return file


def percent_escaped(name: str, unsafe: str) -> str:
    """Replace what the pattern `unsafe` matches as a URL would: `/` becomes `%2F`."""
    return re.sub(unsafe, lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
