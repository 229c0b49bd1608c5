"""`converter.batch`."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from converter import hub
from converter.api.calls import public
from converter.batches.finding import ModelFile, find_models
from converter.batches.job import Job, JobResult, Listener
from converter.batches.local import default_worker_count, run_locally
from converter.batches.options import checked, is_live, with_config_read
from converter.batches.places import assign_places
from converter.batches.sharing import kept_apart
from converter.errors import ConfigError, OutputError
from converter.paths import expanded, working_folder
from converter.pipeline.stream import Progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

__all__ = ["Batch", "JobResult", "batch"]

_JOB_LIST_SUFFIXES = (".yaml", ".yml", ".json")


class Batch(NamedTuple):
    """What `batch` did: one result for each job, in the order of the inputs."""

    jobs: list[JobResult]
    seconds: float

    @property
    def failed(self) -> list[JobResult]:
        return [job for job in self.jobs if job.status == "failed"]

    @property
    def counts(self) -> Counter[str]:
        """How many jobs have each status."""
        return Counter(job.status for job in self.jobs)

    def to_dict(self) -> dict[str, Any]:
        """The content of `--json`."""
        jobs = [job._asdict() for job in self.jobs]
        return {"jobs": jobs, "counts": dict(self.counts), "seconds": self.seconds}


@public
def batch(
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    jobs: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    layout: str | None = None,
    like: object = None,
    dtype: object = None,
    dequantize: bool | None = None,
    fold_batchnorm: bool | None = None,
    batchnorm_epsilon: float | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    trial_inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    allow_missing: Sequence[str] | None = None,
    proof: bool = True,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Batch:
    """Convert many models into the folder `output`, skipping those that are up to date.

    A bad model raises nothing: look at the result's `failed`. Arguments not listed here are `convert`'s.

    Args:
        inputs: folders, globs, model files, `hf://` addresses or YAML job lists.
        jobs: how many processes to run on this machine. The default is one for each core, up to 16;
            or one for every four cores, if `like` names code.
        executor: runs the jobs instead. Its workers must see the same files at the same paths.
        scheduler: the address of a Dask scheduler, to run the jobs instead.
        like: as for `convert`. With a live model, the jobs run in this process, and none is skipped.
        trial_inputs: `convert`'s `inputs`, and the flag `--inputs`.
        force: convert every model again, and replace files that no batch wrote.
        progress: called with the bytes of the model files done and in all. A running job counts in part.

    Raises:
        WeightportError: for a wrong option, config or job list, before any job has run.
    """
    started = time.perf_counter()
    if sum(choice is not None for choice in (jobs, executor, scheduler)) > 1:
        raise ConfigError("give only one of a number of jobs, an executor and a scheduler")
    if jobs is not None and jobs < 1:
        raise ConfigError(f"the number of jobs must be at least 1, not {jobs}")
    if is_live(like) and (executor is not None or scheduler is not None or (jobs or 1) > 1):
        raise ConfigError("a live model cannot go to other processes; name its code, as in like='nets:build'")
    if not os.fspath(output) or (os.path.lexists(output) and not os.path.isdir(output)):
        raise OutputError(f"{os.fspath(output)}: a batch writes into a folder, and this is not one")
    flags = {
        "config": config,
        "layout": layout,
        "like": like,
        "dtype": dtype,
        "dequantize": dequantize,
        "fold_batchnorm": fold_batchnorm,
        "batchnorm_epsilon": batchnorm_epsilon,
        "format": format,
        "max_shard_size": max_shard_size,
        "inputs": trial_inputs,
        "shapes": shapes,
        "outputs": outputs,
        "allow_missing": allow_missing,
        "proof": None if proof else False,
    }
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    sources = [expanded(os.fspath(source)) for source in given]
    if not working_folder() and (lost := [p for p in (*sources, os.fspath(output)) if _is_relative(p)]):
        raise ConfigError(f"{lost[0]}: the path is relative, and the working folder has been deleted")
    job_lists = [source for source in sources if not os.path.isdir(source) and _is_job_list(source)]
    folder, run = os.path.abspath(output), os.urandom(8).hex()
    work = _jobs(_find(sources, {*job_lists}, with_config_read(flags)), folder, force, dry_run, run)
    work = kept_apart(work, job_lists)
    results = _run(work, jobs, executor, scheduler, progress)
    return Batch(results, time.perf_counter() - started)


def _is_relative(path: str) -> bool:
    return not (os.path.isabs(path) or hub.is_address(path))


def _find(sources: list[str], job_lists: Container[str], flags: Mapping[str, Any]) -> list[ModelFile]:
    options = checked(flags)
    several_folders = len({os.path.abspath(source) for source in sources if os.path.isdir(source)}) > 1
    models = []
    for source in sources:
        if source in job_lists:
            from converter.batches.joblist import read_job_list

            models += read_job_list(source, {name: v for name, v in flags.items() if v is not None})
        else:
            models += find_models(source, options, under_own_name=several_folders and os.path.isdir(source))
    return models


def _jobs(models: Sequence[ModelFile], folder: str, force: bool, dry_run: bool, run: str) -> list[Job]:
    placed = assign_places([found for found in models if not found.problem], folder)
    # A folder writes nothing, and takes no model's place. No output's name ends in a slash.
    unread = {found.model: found for found in models if found.problem}
    placed += [(found, "/".join((*found.parts, ""))) for found in unread.values()]
    return [
        Job(found.model, folder, place, bool(found.output), found.options, force, dry_run, run, found.problem)
        for found, place in placed
    ]


def _is_job_list(source: str) -> bool:
    if source.lower().endswith(".json") and os.path.isfile(source):
        with open(source, "rb") as file:  # ONNX has a JSON form too, which starts with its version.
            return not re.search(rb'"ir_?[vV]ersion"', file.read(1024))
    return source.lower().endswith(_JOB_LIST_SUFFIXES)


def _run(
    work: list[Job],
    count: int | None,
    executor: Executor | None,
    address: str | None,
    progress: Progress | None,
) -> list[JobResult]:
    sizes = {job.place: os.path.getsize(job.model) if os.path.isfile(job.model) else 1 for job in work}
    results: dict[str, JobResult] = {}
    counted = dict.fromkeys(sizes, 0)
    done, total = 0, sum(sizes.values())

    def advanced(job: Job, share: float) -> None:
        nonlocal done
        # A job that is tried again does not set the count back.
        now = max(int(share * sizes[job.place]), counted[job.place])
        done, counted[job.place] = done + now - counted[job.place], now
        if progress:
            progress(done, total)

    def finished(job: Job, result: JobResult) -> None:
        results[job.place] = result
        advanced(job, 1)

    listener = Listener(finished, advanced if progress else None)
    if progress:
        progress(0, total)
    # With the largest first, no worker is left with a long job at the end.
    queue = sorted(work, key=lambda job: -sizes[job.place])
    if any(is_live(job.options.get("like")) for job in work):
        from converter.batches.task import run_job

        for job in queue:
            finished(job, run_job(job, partial(advanced, job) if progress else None))
    elif executor is None and address is None:
        run_locally(queue, count or default_worker_count(any(job.runs_code for job in work)), listener)
    else:
        from contextlib import nullcontext

        from converter.batches.remote import dask_executor, run_on

        with nullcontext(executor) if executor is not None else dask_executor(address or "") as engine:
            run_on(engine, queue, finished)
    return [results[job.place] for job in work]
