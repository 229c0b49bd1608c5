"""What goes to a worker, and what comes back. Both are plain data, so any executor can carry them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from converter.api.factories import Factory


class Job(NamedTuple):
    """One conversion. `model` and `folder` are absolute, because a worker may run anywhere.

    Attributes:
        place: the output's path within `folder`, with `/` between its parts.
        named: whether the user chose the place, which then need not stay with one model.
        options: `convert`'s keyword arguments.
        run: tells this batch's outputs from those of an earlier one.
        problem: why the job fails without being tried.
        protected: files of other jobs that lie where this one writes.
        target_stamps: the files of its target and its inputs, as they were when the batch began.
    """

    model: str
    folder: str
    place: str
    named: bool
    options: dict[str, Any]
    force: bool
    dry_run: bool
    run: str
    problem: str | None = None
    protected: tuple[str, ...] = ()
    target_stamps: dict[str, list[int]] | None = None

    @property
    def runs_code(self) -> bool:
        if (like := self.options.get("like")) is None:
            return False
        from converter.pretrained.configs import names_config

        return isinstance(like, Factory) or names_config(like, to_folder=False)

    @property
    def output(self) -> str:
        return os.path.join(self.folder, *self.place.split("/"))


class JobResult(NamedTuple):
    """How one job ended. `files` are its output's paths; with shards, the last is the index.

    `status` is "skipped" if the output was up to date, and "planned" if a dry run would write it.
    """

    model: str
    output: str
    status: Literal["converted", "skipped", "planned", "failed"]
    files: tuple[str, ...] = ()
    tensors: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    error: str | None = None


class Listener(NamedTuple):
    """Hears of each job's end, and of the share of it that is done, where the engine can tell."""

    finished: Callable[[Job, JobResult], None]
    advanced: Callable[[Job, float], None] | None


def failure(job: Job, error: str) -> JobResult:
    return JobResult(job.model, job.output, "failed", error=error)
