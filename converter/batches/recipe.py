"""Everything that decides an output, so that a change to any of it is noticed."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence

from converter import hub
from converter.api.factories import Factory
from converter.batches.job import Job
from converter.batches.options import ConfigText
from converter.batches.records import digest
from converter.paths import native
from converter.version import __version__
from converter.writers.shard_index import INDEX_SUFFIX, shard_paths


class Recipe:
    """Make it before reading the inputs: one that changes meanwhile then looks new to the next run."""

    def __init__(self, job: Job) -> None:
        path = hub.download(hub.parse(job.model)) if hub.is_address(job.model) else job.model
        self._data_folder = os.path.dirname(path)
        options = dict(job.options)
        if isinstance(config := options.get("config"), ConfigText):
            options["config"] = digest(config.data)
        if "like" in options:
            options["like"] = _target(options["like"], job)
        if (inputs := options.get("inputs")) is not None:
            options["inputs"] = _version(inputs) if isinstance(inputs, str) else digest(pickle.dumps(inputs))
        self._known = repr((__version__, sorted(options.items()), _version(path)))

    def digest(self, external_data: Sequence[str]) -> str:
        versions = [_version(os.path.join(self._data_folder, native(location))) for location in external_data]
        return digest(f"{self._known}{versions}".encode())


def _target(like: object, job: Job) -> object:
    if hub.is_address(like):
        from converter.pretrained.configs import config_path

        return _content(config_path(like))
    if isinstance(like, str):
        return [_version(part) for part in template_files(like)]
    if isinstance(like, Factory):
        source = like.source()
        return like.code, like.name, source and _content(source)
    return job.run  # Nothing tells whether a live model has changed.


def _content(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read())


def _version(path: str) -> tuple[int, ...]:
    """Archives and `cp -p` keep a file's time of modification, but not its time of change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def template_files(path: str) -> list[str]:
    if os.path.isdir(path):
        return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return [path, *shard_paths(path)] if path.endswith(INDEX_SUFFIX) else [path]
