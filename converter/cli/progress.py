"""The progress bar. tqdm is imported only when there is a terminal to show one on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from converter.pipeline.stream import Progress


@contextmanager
def progress_bar(quiet: bool, counts_bytes: bool = True) -> Iterator[Progress | None]:
    """The bar appears with the first call. A search's goes once it is full, and makes room for the next."""
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from threading import RLock

    from tqdm import tqdm

    # tqdm's own lock would load multiprocessing.
    tqdm.set_lock(RLock())
    # A container's terminal often has no size, and tqdm would draw nothing on it.
    size: dict[str, Any] = {"dynamic_ncols": True} if _has_size() else {"ncols": 79, "nrows": 24}
    style: dict[str, Any] = (
        {"unit": "B", "unit_scale": True} if counts_bytes else {"desc": "Searching", "unit": " steps"}
    )
    bars: list[tqdm[NoReturn]] = []

    def update(done: int, total: int) -> None:
        if not bars:
            bars.append(tqdm(total=total, leave=False, **style, **size))
        bars[0].total = total
        bars[0].update(done - bars[0].n)
        if done >= total and not counts_bytes:
            bars.pop().close()

    try:
        yield update
    finally:
        for bar in bars:
            bar.close()


def _has_size() -> bool:
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except OSError:  # Windows calls its null device a terminal.
        return False
