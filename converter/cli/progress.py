"""The progress bar. tqdm is imported only when there is a terminal to show one on."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from converter.pipeline.stream import Progress


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress | None]:
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from threading import RLock

    from tqdm import tqdm

    # tqdm's own lock would load multiprocessing.
    tqdm.set_lock(RLock())
    bars: list[tqdm[NoReturn]] = []

    def update(done: int, total: int) -> None:
        if not bars:
            bars.append(tqdm(total=total, unit="B", unit_scale=True, leave=False, dynamic_ncols=True))
        bars[0].total = total
        bars[0].update(done - bars[0].n)

    try:
        yield update
    finally:
        for bar in bars:
            bar.close()
