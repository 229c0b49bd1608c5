"""Runs jobs on an existing engine: any `concurrent.futures.Executor`, or a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from contextlib import contextmanager

from converter.batches.job import Job, JobResult, failure
from converter.batches.task import clean_up, run_job
from converter.errors import ConfigError, import_extra


def run_on(executor: Executor, jobs: Sequence[Job], finished: Callable[[Job, JobResult], None]) -> None:
    futures: dict[Future[JobResult], Job] = {}
    try:
        for job in jobs:
            try:
                futures[executor.submit(run_job, job)] = job
            except BrokenExecutor as error:
                finished(job, _lost(job, error))
        for future in as_completed(futures):
            job = futures.pop(future)
            try:
                result = future.result()
            except Exception as error:  # Each engine has its own for a lost worker.
                clean_up(job)
                result = _lost(job, error)
            finished(job, result)
    finally:
        for future in futures:
            future.cancel()


def _lost(job: Job, error: BaseException) -> JobResult:
    return failure(job, f"{job.model}: the executor lost the job: {type(error).__name__}: {error}")


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    distributed = import_extra("distributed", "dask", "a scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{address}: cannot connect to this Dask scheduler: {error}") from error
    with client:
        yield client.get_executor(pure=False)
