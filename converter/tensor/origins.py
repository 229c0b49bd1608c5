"""Notices that an input changes while it is in use.

Inputs are mapped, so what another program writes to one shows through at once. Whatever was read within
`Watch()` is therefore checked afterwards, and before any output is renamed into place.
"""

from __future__ import annotations

import os
from contextvars import ContextVar

from converter.errors import ModelError
from converter.paths import absolute

_watched: ContextVar[set[Origin] | None] = ContextVar("watched", default=None)


class Origin:
    """A file as it was when it was opened. `is_lost` is set once its pages could not be read."""

    __slots__ = ("_label", "_path", "_identity", "_version", "is_lost")

    def __init__(self, path: str, status: os.stat_result) -> None:
        self._label = path
        self._path = absolute(path)
        self._identity = status.st_dev, status.st_ino
        self._version = status.st_size, status.st_mtime_ns
        self.is_lost = False

    def is_as(self, other: Origin) -> bool:
        return (self._identity, self._version) == (other._identity, other._version)

    def has_changed(self) -> bool | None:
        """None if the path now names another file, or none. What is mapped outlives its name."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        if (status.st_dev, status.st_ino) != self._identity:
            return None
        return (status.st_size, status.st_mtime_ns) != self._version

    def check(self) -> None:
        if self.is_lost or self.has_changed():
            raise self.error()

    def error(self) -> ModelError:
        return ModelError(f"{self._label}: the file has changed since it was opened")

    def watch(self) -> None:
        """Call this before reading. Outside a `Watch`, it checks the file each time."""
        watched = _watched.get()
        if watched is None:
            self.check()
        elif self not in watched:
            self.check()
            watched.add(self)


class Watch:
    """The block fails if a file that it read has changed, and that cause takes the place of any other."""

    __slots__ = ("_token",)

    def __enter__(self) -> None:
        self._token = _watched.set(set())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None or issubclass(kind, Exception):
                check_watched()
        finally:
            _watched.reset(self._token)


def check_watched() -> None:
    for origin in tuple(_watched.get() or ()):
        origin.check()


def settle_watched() -> None:
    """The last check before an output appears. A later change cannot spoil it, and must not fail the call."""
    check_watched()
    if watched := _watched.get():
        watched.clear()
