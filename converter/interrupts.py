"""Ctrl-C can land between any two steps of the main thread.

That includes the steps inside threading's Semaphore, Condition and Event, and so inside a Future: one is then
left locked, and the other thread waits for ever. Our threads therefore meet only through SimpleQueue and
plain locks, which are written in C.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import Thread

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM over a few quick steps that belong together."""
    received: list[int] = []
    previous = {}
    try:
        with suppress(ValueError):  # Only the main thread handles signals.
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) is not None:
                    previous[number] = signal.signal(number, lambda caught, _: received.append(caught))
        yield
    finally:
        # Ctrl-C comes back last, or it could keep the others from coming back.
        for number, handler in reversed(previous.items()):
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def start_thread(work: Callable[[], None], started: list[Thread]) -> None:
    """The thread is in `started` if and only if it runs."""
    from threading import Thread

    with signals_deferred():
        (thread := Thread(target=work, daemon=True)).start()
        started.append(thread)
