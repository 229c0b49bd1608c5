"""Maps a file without keeping it open, and survives its truncation. For POSIX systems.

Python's own mapping holds a descriptor for as long as it lives, and reading past the end of a file that has
shrunk ends the process with SIGBUS. Importing this module installs a handler for that signal, which passes
on any fault that is not ours. One from the signal module would never run: it waits for the read to finish.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
from _thread import get_ident
from ctypes import c_int, c_int64, c_size_t, c_void_p
from weakref import ref

from converter.tensor.origins import Origin

_MAP_FIXED = 0x10
_MAP_FAILED = c_void_p(-1).value
# Room for a `Py_buffer` or a `struct sigaction`. Only the first field is read, which is an address in both.
_Record = c_void_p * 64

_libc = ctypes.CDLL(None, use_errno=True)
# Where an offset can be 32 bits wide, `mmap64` is the one that takes 64.
_mmap = getattr(_libc, "mmap64", None) or _libc.mmap
_mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_mmap.restype = c_void_p
_get_buffer, _release_buffer = ctypes.pythonapi["PyObject_GetBuffer"], ctypes.pythonapi["PyBuffer_Release"]

_mappings: dict[ref[mmap.mmap], tuple[int, Origin]] = {}
# The threads that have retried a read since a mapping was last blanked. None until one has been.
_retried: set[int] | None = None


def map_pages(descriptor: int, size: int, origin: Origin) -> mmap.mmap:
    # The file takes the place of anonymous pages, which Python then reads and unmaps as its own.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = _address(pages)
    _map_over(address, size, mmap.MAP_SHARED, descriptor)
    _mappings[ref(pages, _mappings.pop)] = address, origin
    return pages


def _address(pages: mmap.mmap) -> int:
    """ctypes itself gives the address only of a buffer that can be written."""
    buffer = _Record()
    try:
        _get_buffer(ctypes.py_object(pages), buffer, 0)
        return buffer[0] or 0
    finally:
        _release_buffer(buffer)


def _map_over(address: int, size: int, flags: int, descriptor: int) -> None:
    if _mmap(address, size, mmap.PROT_READ, flags | _MAP_FIXED, descriptor, 0) == _MAP_FAILED:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def _on_bus_error(number: int) -> None:
    """When this returns, the failed read is tried again. It then finds zeros, and its `Watch` raises."""
    global _retried
    alive = [(pages, *found) for key, found in _mappings.copy().items() if (pages := key())]
    changed = [entry for entry in alive if entry[2].has_changed()]
    suspects = changed or [entry for entry in alive if entry[2].has_changed() is None]
    if not changed and _retried is not None and get_ident() not in _retried:
        _retried.add(get_ident())  # Another thread may have met the same fault, and dealt with it.
    elif suspects:
        for pages, address, origin in suspects:
            origin.is_lost = True
            _map_over(address, len(pages), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            _retried = set()
            _mappings.pop(ref(pages), None)
    else:
        _libc.sigaction(number, _previous_action, None)
        if not _previous_action[0]:  # The default, which must also end a process that was sent the signal.
            _libc["raise"](number)


_previous_action = _Record()
_handler = ctypes.CFUNCTYPE(None, c_int)(_on_bus_error)
_libc.sigaction(signal.SIGBUS, None, _previous_action)
_libc.signal(signal.SIGBUS, _handler)
