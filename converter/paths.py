"""Paths as people and models write them, in the form that this system needs."""

from __future__ import annotations

import os
from contextlib import suppress


def expanded(path: str) -> str:
    """A path from the user. No shell has seen the `~` in a string, a job list or `--output=~/x`."""
    return native(os.path.expanduser(path))


def native(name: str) -> str:
    """A file name that the locale cannot spell stands for its UTF-8 bytes."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        with suppress(UnicodeEncodeError):
            return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def as_text(name: str) -> str:
    """Undoes `native`, for a file name that is written into another file."""
    with suppress(UnicodeError):
        return name.encode(errors="surrogateescape").decode()
    return name


def working_folder() -> str:
    """Empty if the folder was deleted, which must not matter to absolute paths."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def absolute(path: str) -> str:
    """Unlike `abspath`, it leaves `link/..` to the system. Without a working folder, nothing changes."""
    return path if os.path.isabs(path) else os.path.join(working_folder(), path)


def shortened(path: str) -> str:
    """For people: without the working folder in front."""
    return path.removeprefix(os.path.join(working_folder(), ""))
