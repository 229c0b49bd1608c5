"""The branches for Windows and macOS, against stand-ins that behave as their manuals say."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest

from converter.pipeline import locking


def pretend(monkeypatch, platform, module, **members):
    monkeypatch.setattr(locking, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(locking, "_POLL_SECONDS", 0)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**members))


def windows(monkeypatch, *failures):
    left = list(failures)

    def attempt(descriptor, mode, length):
        if left:
            raise OSError(left.pop(0), "no lock")

    pretend(monkeypatch, "win32", "msvcrt", locking=attempt, LK_NBLCK=2)
    return left


def test_windows_waits_for_a_held_lock(monkeypatch):
    left = windows(monkeypatch, *[errno.EACCES] * 30)
    assert not locking.lock(3, wait=False)
    assert locking.lock(3, wait=True) and not left


@pytest.mark.parametrize("wait", [False, True])
def test_windows_does_not_wait_for_a_lock_that_cannot_be_had(wait, monkeypatch):
    windows(monkeypatch, errno.EINVAL)
    with pytest.raises(OSError, match="no lock"):
        locking.lock(3, wait)


@pytest.mark.parametrize(("supported", "expected"), [(True, [51]), (False, [51, "fsync"])])
def test_macos_flushes_the_drives_cache(supported, expected, monkeypatch):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "not here")

    pretend(monkeypatch, "darwin", "fcntl", fcntl=control, F_FULLFSYNC=51)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    locking.flush_to_disk(3)
    assert calls == expected
