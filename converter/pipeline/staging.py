"""Makes an output appear whole or not at all.

Files are written in a hidden folder beside the output, and renamed into place. The folder's name
follows from the output's, so a killed run leaves one at most, and the next run clears it.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from zlib import crc32

from converter.errors import OutputError
from converter.interrupts import Duty, signals_deferred
from converter.pipeline import locking
from converter.tensor.origins import settle_watched

_LOCK = ".weightport-lock"
_workshop: ContextVar[str | None] = ContextVar("workshop", default=None)


def check_replaceable(paths: Iterable[str], inputs: Iterable[str], force: bool) -> None:
    existing = [path for path in paths if os.path.lexists(path)]
    protected = {identity(path) for path in inputs if os.path.exists(path)} if existing else set()
    for path in existing:
        if os.path.exists(path):
            if not os.path.isfile(path):
                raise OutputError(
                    f"{path}: this is {'a folder' if os.path.isdir(path) else 'no regular file'}"
                )
            if identity(path) in protected:
                raise OutputError(f"{path}: this is one of the inputs, and is never replaced")
        if not force:
            raise OutputError(f"{path}: the file exists; use --force to replace it")


@contextmanager
def staging_folder(output: str) -> Iterator[str]:
    """An empty folder for this output's files. A second run to the same output waits for the first."""
    parent, name = os.path.split(_followed(output))
    if parent == _workshop.get():
        yield parent
        return
    encoded = os.fsencode(name)
    folder = os.path.join(parent, f".{name if len(encoded) < 200 else crc32(encoded)}.partial")
    try:
        os.makedirs(parent or ".", exist_ok=True)
        with _locked(folder):
            _clear(folder)
            yield folder
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise OutputError(f"{output}: cannot be written: {cause}") from error


@contextmanager
def workshop(output: str) -> Iterator[str]:
    """As `staging_folder`. An output inside it is written in place, since no one else can see it there."""
    with staging_folder(output) as folder:
        token = _workshop.set(folder)
        try:
            yield folder
        finally:
            _workshop.reset(token)


def publish(staged: str, path: str) -> None:
    settle_watched()
    if os.path.exists(path):
        prepare_to_replace(staged, path)
    move(staged, path)


def move(staged: str, path: str) -> None:
    """Rename a file into place. A link stays, and its target is replaced."""
    try:
        os.replace(staged, _followed(path))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        from shutil import copy2

        # A link has put the two on different file systems.
        with staging_folder(path) as folder:
            copy2(staged, copy := os.path.join(folder, "copy"))
            with open(copy, "r+b") as file:
                locking.flush_to_disk(file.fileno())
            os.replace(copy, _followed(path))
        os.unlink(staged)


def _followed(path: str) -> str:
    if not os.path.islink(path):
        return path
    if os.path.islink(target := os.path.realpath(path)):
        raise OutputError(f"{path}: this link leads round in a circle")
    return target


def prepare_to_replace(staged: str, old: str) -> None:
    """Flush the new file, so that a power cut cannot lose both; and keep a private file private."""
    with open(staged, "r+b") as file:
        locking.flush_to_disk(file.fileno())
    mode, old_mode = stat.S_IMODE(os.stat(staged).st_mode), os.stat(old).st_mode
    if (narrowed := mode & (old_mode | stat.S_IRWXU)) != mode:
        os.chmod(staged, narrowed)


@contextmanager
def text_staged(path: str, text: str, inputs: Iterable[str] = (), force: bool = False) -> Iterator[None]:
    """Write a text file that appears only if the block succeeds."""
    if is_stream(path):
        yield
        _send(path, text)
        return
    with staging_folder(path) as folder:
        check_replaceable([path], inputs, force)
        staged = os.path.join(folder, "text")
        with open(staged, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
        yield
        publish(staged, path)


def write_text(path: str, text: str, inputs: Iterable[str] = (), force: bool = False) -> None:
    with text_staged(path, text, inputs, force):
        pass


def check_text_replaceable(path: str, inputs: Iterable[str], force: bool) -> None:
    if not is_stream(path):
        check_replaceable([path], inputs, force)


def is_stream(path: str) -> bool:
    """Whether text for this path is sent and replaces nothing: a pipe, a terminal, or our own output."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _own_output(path) is not None


def _own_output(path: str) -> int | None:
    """The descriptor behind a link such as /dev/stdout. Opening it anew would write over what it holds."""
    for descriptor in (1, 2) if os.path.islink(path) else ():
        with suppress(OSError):
            if _is_open_as(path, descriptor):
                return descriptor
    return None


def _send(path: str, text: str) -> None:
    own = _own_output(path)
    try:
        with open(own or path, "w", encoding="utf-8", newline="\n", closefd=own is None) as file:
            file.write(text)
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        pass
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {error.strerror}") from error


class _Claim:
    """One attempt at the lock of a staging folder."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, os.path.join(folder, _LOCK)
        self._descriptor: int | None = None
        self._is_held = False

    def take(self) -> bool:
        with signals_deferred():
            self._descriptor = _open_lock(self._folder, self._lock)
        if self._descriptor is None:
            return False
        self._is_held = locking.lock(self._descriptor, wait=True)
        # The run that we waited for has removed its lock file.
        return _is_open_as(self._lock, self._descriptor)

    def release(self) -> None:
        if (descriptor := self._descriptor) is None:
            return
        is_ours = False
        with suppress(OSError):
            # A run that was interrupted before it had the lock still removes the folder that it made.
            is_held = self._is_held or locking.lock(descriptor, wait=False)
            if is_ours := is_held and _is_open_as(self._lock, descriptor):
                _clear(self._folder)
                os.unlink(self._lock)
        locking.unlock(descriptor)
        os.close(descriptor)
        if is_ours:
            with suppress(OSError):
                if sys.platform == "win32":  # There, an open file cannot be removed.
                    os.unlink(self._lock)
                os.rmdir(self._folder)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    while True:
        claim = _Claim(folder)
        releasing = Duty(claim.release)
        try:
            if claim.take():
                yield
                return
        finally:
            releasing.do()


def _open_lock(folder: str, lock: str) -> int | None:
    """None if another run removed the folder in the meantime."""
    with suppress(FileExistsError):
        os.mkdir(folder)
    try:
        status = os.lstat(folder)
        if not stat.S_ISDIR(status.st_mode):
            raise OutputError(f"{folder}: this is in the way of the temporary folder")
        return os.open(lock, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    except FileNotFoundError:
        return None


def _clear(folder: str) -> None:
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            from shutil import rmtree

            rmtree(path)
        elif name != _LOCK:
            os.unlink(path)


def _is_open_as(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
