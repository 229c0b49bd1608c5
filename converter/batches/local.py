"""Runs jobs in processes on this machine.

`ProcessPoolExecutor` will not do: it runs the user's script again in each worker unless that has a
`__main__` guard, and one worker's death fails every job.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from converter.batches.job import Job, JobResult, Listener, failure
from converter.interrupts import Duty, signals_deferred

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from converter.batches.worker import serve; serve()"
_ATTEMPTS = 2
_GRACE_SECONDS = 10
# More than this only compete for the disk, and each takes memory.
_MOST_BY_DEFAULT = 16
# A framework has threads of its own, and a run takes far more memory than a conversion.
_CORES_FOR_A_MODEL = 4


def default_worker_count(runs_code: bool = False) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // (_CORES_FOR_A_MODEL if runs_code else 1), 1), _MOST_BY_DEFAULT)


def run_locally(jobs: Sequence[Job], count: int, listener: Listener) -> None:
    """The listener is called in this thread. No worker outlives the call."""
    waiting = deque(jobs)
    results: SimpleQueue[tuple[Job, JobResult | float]] = SimpleQueue()
    workers = [_Worker(waiting, results, listener.advanced is not None) for _ in range(min(count, len(jobs)))]

    def dismiss() -> None:
        waiting.clear()
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.wait()

    dismissing = Duty(dismiss)
    try:
        with signals_deferred():
            for worker in workers:
                worker.start()
        remaining = len(jobs)
        while remaining:
            try:
                job, news = results.get(timeout=0.2)  # On Windows, Ctrl-C does not end a wait.
            except Empty:
                continue
            if isinstance(news, JobResult):
                listener.finished(job, news)
                remaining -= 1
            elif listener.advanced:
                listener.advanced(job, news)
    finally:
        dismissing.do()


class _Worker(threading.Thread):
    """Feeds one process, and starts another when that dies."""

    def __init__(
        self, waiting: deque[Job], results: SimpleQueue[tuple[Job, JobResult | float]], tells_progress: bool
    ) -> None:
        super().__init__(daemon=True)
        self._waiting = waiting
        self._results = results
        self._tells_progress = tells_progress
        self._process: subprocess.Popen[bytes] | None = None
        self._dismissed = False
        self._sending = threading.Lock()

    def run(self) -> None:
        with suppress(IndexError):
            while True:
                job = self._waiting.popleft()
                try:
                    result = self._attempt(job)
                except Exception as error:  # The batch waits for a result for every job.
                    result = failure(job, f"{job.model}: no worker could take the job: {error}")
                self._results.put((job, result))
        self._end_process()

    def dismiss(self) -> None:
        with self._sending, suppress(OSError):
            self._dismissed = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait(self) -> None:
        if self.is_alive():
            self.join(_GRACE_SECONDS)
            if process := self._process:
                process.kill()
            self.join(_GRACE_SECONDS)

    def _attempt(self, job: Job) -> JobResult:
        for _ in range(_ATTEMPTS):
            if result := self._ask(job):
                return result
            status = self._end_process()
        from converter.batches.task import clean_up

        clean_up(job)
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        return failure(job, f"{job.model}: the worker died on each of {_ATTEMPTS} attempts ({cause})")

    def _ask(self, job: Job) -> JobResult | None:
        """None if the process ends without an answer."""
        with self._sending:
            if self._dismissed:
                return None
            process = self._process = self._process or _start_process()
            assert process.stdin and process.stdout
            with suppress(OSError):
                process.stdin.write(pickle.dumps((job, self._tells_progress)))
                process.stdin.flush()
        try:
            while not isinstance(news := pickle.load(process.stdout), JobResult):
                self._results.put((job, news))
        except (EOFError, pickle.UnpicklingError):
            return None
        return news

    def _end_process(self) -> int:
        if (process := self._process) is None:
            return 0
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass
        status = process.wait()
        self._process = None
        return status


def _start_process() -> subprocess.Popen[bytes]:
    # In a group of its own, a worker does not get the terminal's Ctrl-C; it is dismissed in good order.
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
