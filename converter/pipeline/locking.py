"""The two things about files that differ between systems: locking one, and flushing it to the disk.

The filelock package does the first, but importing it takes longer than a small conversion.
"""

from __future__ import annotations

import errno
import os
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.05


def lock(descriptor: int, wait: bool) -> bool:
    """False if another holds the lock. Any other failure raises."""
    if sys.platform == "win32":
        import msvcrt

        # The mode that waits gives up after ten seconds, and does not heed Ctrl-C.
        while True:
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return True
            except OSError as error:
                if error.errno != errno.EACCES:
                    raise
            if not wait:
                return False
            time.sleep(_POLL_SECONDS)
    else:
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True


def unlock(descriptor: int) -> None:
    """Closing is not enough: Windows lets go only in its own time, and a forked child shares the lock."""
    with suppress(OSError):
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)


def flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, `fsync` stops at the drive's cache. Not every file system can do more.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
