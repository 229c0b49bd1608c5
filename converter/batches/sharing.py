"""Keeps the jobs of one batch apart: none may replace a file that another reads or writes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from converter import hub
from converter.api.factories import Factory
from converter.api.load import load
from converter.batches.job import Job
from converter.batches.options import ConfigText
from converter.batches.places import without_shard_number
from converter.batches.recipe import template_files
from converter.batches.records import stamp
from converter.errors import WeightportError
from converter.paths import native
from converter.pipeline.staging import identity
from converter.writers.shard_index import INDEX_SUFFIX, shard_paths


def kept_apart(jobs: Sequence[Job], job_lists: Sequence[str]) -> list[Job]:
    """The jobs, each with the files that it must leave alone, and with its target as it is now."""
    # Jobs with the same options share one dict.
    options = {id(job.options): job for job in jobs}
    stamps = {key: {path: stamp(path) for path in _target_files(job)} for key, job in options.items()}
    configs = [
        text.path for job in options.values() if isinstance(text := job.options.get("config"), ConfigText)
    ]
    read = [*job_lists, *configs, *(path for files in stamps.values() for path in files)]
    read += [job.model for job in jobs if not hub.is_address(job.model)]
    present = {job.place: list(_present_files(job.output)) for job in jobs}
    if any(job.force for job in jobs):  # Otherwise only a batch's own outputs are replaced.
        read += _external_data(jobs, [path for paths in present.values() for path in paths])
    inputs = {identity(path) for path in read if os.path.exists(path)}
    # Shards that have lost their index are found only by name.
    strays: dict[str, list[str]] = {}
    for path in dict.fromkeys(read):
        if (output := without_shard_number(path)) != path:
            strays.setdefault(os.path.realpath(output), []).append(path)
    links = {job.place: os.path.realpath(job.output) for job in jobs if os.path.islink(job.output)}
    writers = Counter(os.path.realpath(job.output) for job in jobs) if links else Counter()

    def prepared(job: Job) -> Job:
        protected = [path for path in present[job.place] if identity(path) in inputs]
        protected += strays.get(os.path.realpath(job.output), []) if strays else []
        if writers[links.get(job.place, "")] > 1:
            job = job._replace(problem=f"{job.output}: this is a link to another job's output")
        return job._replace(protected=tuple(protected), target_stamps=stamps[id(job.options)])

    return list(map(prepared, jobs))


def _target_files(job: Job) -> Iterator[str]:
    like, inputs = job.options.get("like"), job.options.get("inputs")
    if isinstance(like, Factory):
        # Looking for a module inside a package would import the package, here and not in a worker.
        is_plain = like.code.endswith(".py") or "." not in like.code
        yield from filter(None, [like.source() if is_plain else None])
    elif isinstance(like, str) and not hub.is_address(like):
        from converter.checkpoints.opening import checkpoint_file
        from converter.pretrained.configs import config_path, names_config

        with suppress(WeightportError):  # The job reports it.
            is_config = names_config(like, to_folder=False)
            yield from [config_path(like)] if is_config else template_files(checkpoint_file(like))
    if isinstance(inputs, str):
        yield inputs


def _present_files(output: str) -> Iterator[str]:
    paths = [output]
    if os.path.isfile(index := output + INDEX_SUFFIX):
        paths += [index, *shard_paths(index)]
    return filter(os.path.exists, paths)


def _external_data(jobs: Sequence[Job], endangered: Sequence[str]) -> Iterator[str]:
    """A model's data lies in its own folder, so only models above an existing output need be opened."""
    folders = set()
    for path in map(os.path.realpath, endangered):
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    for job in jobs if folders else ():
        folder = os.path.dirname(job.model)
        if not hub.is_address(job.model) and os.path.realpath(folder) in folders:
            with suppress(WeightportError), load(job.model) as model:
                yield from (os.path.join(folder, native(location)) for location in model.external_locations)
