"""Runs one job, wherever the executor put it. Running a job twice, even at once, is harmless."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from converter import hub
from converter.api.convert import Conversion, convert
from converter.api.load import load
from converter.batches import records
from converter.batches.job import Job, JobResult, failure
from converter.batches.options import ConfigText
from converter.batches.recipe import Recipe
from converter.batches.records import Record
from converter.errors import ModelError, OutputError, WeightportError
from converter.interrupts import dutifully, signals_deferred
from converter.pipeline import shards, staging
from converter.pipeline.staging import check_replaceable
from converter.pipeline.stream import Progress
from converter.reader import Model
from converter.tensor.origins import Watch
from converter.writers.shard_index import INDEX_SUFFIX

# A proof takes much longer than writing its result.
_SEARCH_SHARE = 0.8
_SECONDS_BETWEEN_NEWS = 0.1


def run_job(job: Job, advanced: Callable[[float], None] | None = None) -> JobResult:
    """`advanced` is told, now and then, what share of a long job is done."""
    if job.problem:
        return failure(job, job.problem)
    started = time.perf_counter()
    try:
        with Watch():
            result = dutifully(partial(_run, job, _progress_options(job, advanced) if advanced else {}))
    except WeightportError as error:
        result = failure(job, str(error))
    except Exception as error:  # Whatever one model does, the others go on.
        result = failure(job, f"{job.model}: {type(error).__name__}: {error}")
    return result._replace(seconds=time.perf_counter() - started)


def clean_up(job: Job) -> None:
    """Remove the temporary files of a worker that died."""
    if not job.dry_run and os.path.isdir(os.path.dirname(job.output)):
        with suppress(OutputError), _workshop(job):
            pass


def _progress_options(job: Job, advanced: Callable[[float], None]) -> dict[str, Progress]:
    due, middle = time.monotonic() + _SECONDS_BETWEEN_NEWS, _SEARCH_SHARE if job.runs_code else 0.0

    def tell(start: float, stop: float, done: int, total: int) -> None:
        nonlocal due
        if done < total and (now := time.monotonic()) >= due:
            due = now + _SECONDS_BETWEEN_NEWS
            advanced(start + (stop - start) * done / total)

    return {"search_progress": partial(tell, 0.0, middle), "progress": partial(tell, middle, 1.0)}


def _run(job: Job, progress: Mapping[str, Any]) -> JobResult:
    recipe = Recipe(job)
    record = _record(job)
    if record and _is_done(job, record, recipe):
        clean_up(job)  # A kill just after the last rename leaves empty folders.
        return _result(job, record)
    with load(job.model) as model:
        if job.dry_run:
            return _plan(job, model, record)
        with _workshop(job) as workshop:
            # Another batch may have done it while we waited for the lock.
            record = _record(job)
            if not (record and _is_done(job, record, recipe)):
                digest = recipe.digest(model.external_locations)
                record = _write(job, model, workshop, record, digest, progress)
            return _result(job, record)


def _record(job: Job) -> Record | None:
    try:
        return records.read(job.folder, job.place)
    except OutputError:
        if job.force:
            return None
        raise


def _is_done(job: Job, record: Record, recipe: Recipe) -> bool:
    return (
        (not job.force or record.run == job.run)
        and record.recipe == recipe.digest(record.external_data)
        and record.is_intact(job.output)
    )


def _result(job: Job, record: Record) -> JobResult:
    return JobResult(
        job.model,
        job.output,
        "converted" if record.run == job.run else "skipped",
        tuple(records.beside(job.output, list(record.files))),
        record.tensors,
        record.nbytes,
        notes=tuple(record.notes),
    )


def _options(job: Job) -> dict[str, Any]:
    """A template stays a path, whatever its name looks like."""
    options = dict(job.options)
    if isinstance(like := options.get("like"), str) and not hub.is_address(like):
        from pathlib import Path

        options["like"] = Path(like)
    if isinstance(config := options.get("config"), ConfigText):
        options["config"] = config.config()
    return options


def _check_target(job: Job) -> None:
    """All jobs of a batch must fill the same target."""
    for path, stamp in (job.target_stamps or {}).items():
        if records.stamp(path) != stamp:
            raise ModelError(f"{path}: the file has changed since the batch began; run it again")


def _notes(done: Conversion) -> list[str]:
    return done.summary() if done.match else done.plan.notes


def _plan(job: Job, model: Model, record: Record | None) -> JobResult:
    done = convert(model, job.output, dry_run=True, **_options(job))
    _replaceable_files(job, record, done.files, done.inputs)
    plan = done.plan
    return JobResult(
        job.model,
        job.output,
        "planned",
        (*done.files,),
        len(plan.entries),
        plan.nbytes,
        notes=(*_notes(done),),
    )


def _write(
    job: Job,
    model: Model,
    workshop: str,
    previous: Record | None,
    recipe: str,
    progress: Mapping[str, Any],
) -> Record:
    output = job.output
    _replaceable_files(job, previous, [], [])  # Refuse before the work, where that is possible.
    try:
        done = convert(model, os.path.join(workshop, os.path.basename(output)), **_options(job), **progress)
    except OutputError as error:
        parent = os.path.dirname(output)
        raise OutputError(*(problem.replace(workshop, parent) for problem in error.problems)) from error
    _check_target(job)
    files = {os.path.basename(path): records.stamp(path) for path in done.files}
    paths = records.beside(output, list(files))
    old = _replaceable_files(job, previous, paths, done.inputs)
    record = Record(
        model=records.model_identity(job.model, job.folder),
        recipe=recipe,
        external_data=model.external_locations,
        files=files,
        replaced={os.path.basename(p): records.stamp(p) for p in old if previous and previous.owns(p)},
        run=job.run,
        tensors=len(done.plan.entries),
        nbytes=done.plan.nbytes,
        notes=_notes(done),
    )
    with signals_deferred():
        records.write(job.folder, job.place, record)
        shards.replace(workshop, paths, old)
    return record


def _replaceable_files(
    job: Job, record: Record | None, paths: Sequence[str], inputs: Sequence[str]
) -> list[str]:
    """What writing `paths` replaces. It does not list the folder, which may hold the whole batch."""
    output = job.output
    index = output + INDEX_SUFFIX
    old = [path for path in dict.fromkeys([index, output, *paths]) if os.path.lexists(path)]
    old = list(dict.fromkeys(old + (record.existing(output) if record else [])))
    foreign = [path for path in old if not (record and record.owns(path))]
    if job.force and index in foreign:
        old = list(dict.fromkeys(old + shards.old_files(output, True)))
    check_replaceable(old, [*inputs, *job.protected], force=True)
    if job.force:
        return old
    if foreign:
        known = record and os.path.basename(foreign[0]) in record.files
        cause = "has changed since a batch wrote it" if known else "exists, and no batch wrote it"
        raise OutputError(f"{foreign[0]}: the file {cause}; use --force to replace it")
    if old and record and not job.named and record.model != records.model_identity(job.model, job.folder):
        raise OutputError(f"{output}: another batch has just put another model here; run this one again")
    return old


@contextmanager
def _workshop(job: Job) -> Iterator[str]:
    """Lock the output as `convert` does, and name a folder in which its files can wait for their record."""
    inside = os.path.join(os.path.realpath(job.folder), "")
    if not os.path.join(os.path.realpath(os.path.dirname(job.output)), "").startswith(inside):
        raise OutputError(f"{job.output}: a link leads this path out of the output folder")
    with staging.workshop(job.output) as folder:
        if os.path.isdir(stale := folder + ".batch"):  # Left by a killed run of version 0.1.
            from shutil import rmtree

            rmtree(stale)
        yield folder
