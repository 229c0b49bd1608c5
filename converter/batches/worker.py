"""The program of a local worker: jobs come in on stdin and news of them leaves on stdout, both pickled."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO

from converter.batches.job import Job
from converter.batches.task import run_job


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A plugin that reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: SimpleQueue[tuple[Job, bool] | None] = SimpleQueue()

    def reply(news: object) -> None:
        pickle.dump(news, replies)
        replies.flush()

    gc.freeze()
    gc.disable()
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
        while request := jobs.get():
            job, tells_progress = request
            if job.runs_code:
                gc.enable()  # A framework's arrays hang in cycles.
            reply(run_job(job, reply if tells_progress else None))
            gc.collect()  # One pass per job, which also unmaps its model.
    finally:
        # Skips the traceback of an interruption, and the interpreter's slow exit.
        with suppress(BaseException):
            sys.stdout.flush()
        os._exit(0)


def _listen(requests: BinaryIO, jobs: SimpleQueue[tuple[Job, bool] | None]) -> None:
    """The pipe closes when the batch ends, is interrupted or is killed. Then the job in hand is dropped."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(requests))
    jobs.put(None)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _stop(_number: int, _frame: object) -> None:
    # A second signal would cut the cleaning short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt
