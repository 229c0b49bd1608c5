"""Ctrl-C can land between any two steps of the main thread.

That includes the steps inside threading's Semaphore, Condition and Event, and so inside a Future: one is then
left locked, and the other thread waits for ever. Our threads therefore meet only through SimpleQueue and
plain locks, which are written in C.

It also includes the first step of a `finally` block or of `__exit__`, which is then skipped. So what must be
undone is a `Duty`, and each public function ends by doing those that are left.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from threading import Thread

T = TypeVar("T")

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_duties: ContextVar[dict[Duty, None] | None] = ContextVar("duties", default=None)


class Duty:
    """Quick cleaning up that happens exactly once. Make it before the thing that it cleans up."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self._open = _duties.get()
        if self._open is not None:
            self._open[self] = None

    def do(self) -> None:
        if self._action is None:
            return
        with signals_deferred():
            action, self._action = self._action, None
            if self._open is not None:
                del self._open[self]
            action()


def dutifully(work: Callable[[], T]) -> T:
    """No context manager, since its own exit could be the step that is skipped."""
    duties: dict[Duty, None] = {}
    token = _duties.set(duties)
    try:
        return work()
    finally:
        _duties.reset(token)
        for duty in reversed([*duties]):
            with suppress(OSError):  # The interruption matters more.
                duty.do()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM over a few quick steps that belong together.

    The wrappers in `signal` look each handler up in an enum, which would be a twentieth of a small job.
    """
    received: list[int] = []
    previous = {}
    try:
        with suppress(ValueError):  # Only the main thread handles signals.
            for number in _STOP_SIGNALS:
                if _signal.getsignal(number) is not None:
                    previous[number] = _signal.signal(number, lambda caught, _: received.append(caught))
        yield
    finally:
        # Ctrl-C comes back last, or it could keep the others from coming back.
        for number, handler in reversed(previous.items()):
            _signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def start_thread(work: Callable[[], None], started: list[Thread]) -> None:
    """The thread is in `started` if and only if it runs."""
    from threading import Thread

    with signals_deferred():
        (thread := Thread(target=work, daemon=True)).start()
        started.append(thread)
