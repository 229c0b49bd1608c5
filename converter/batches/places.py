"""Gives every model an output of its own, which it keeps from one run to the next."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import count
from unicodedata import normalize

from converter.batches import records
from converter.batches.finding import ModelFile
from converter.batches.options import output_suffix
from converter.errors import ConfigError, OutputError

_SHARD_NUMBER = re.compile(r"-(\d{5,})-of-(\d{5,})(?=\.[^./]*\Z)")


def assign_places(models: Sequence[ModelFile], folder: str) -> list[tuple[ModelFile, str]]:
    """Each distinct job, with its output's path within `folder`.

    A model keeps the place that an earlier run gave it. Otherwise it gets the first of its candidates that
    no other model wants or has.
    """
    jobs = _distinct(models)
    places: dict[int, str] = {}
    taken: dict[str, ModelFile] = {}

    def give(index: int, place: str) -> None:
        places[index] = place
        if (other := taken.setdefault(_key(place), jobs[index][0])) is not jobs[index][0]:
            raise ConfigError(f"{jobs[index][0].where}: {other.where} also writes {place!r}")

    for index, (found, _) in enumerate(jobs):
        if found.output:
            give(index, found.output)
    resumed = os.path.isdir(os.path.join(folder, records.FOLDER))
    waiting = {}
    for index, (found, suffix) in enumerate(jobs):
        if found.output:
            continue
        identity = records.model_identity(found.model, folder)
        candidates = _candidates(found, suffix, identity)
        # Other arguments may have given it a shorter path before.
        earlier = [*candidates[found.depth - 1 :], *candidates[: found.depth - 1]] if resumed else []
        for place in earlier:
            if _key(place) not in taken and _holder(folder, place) == identity:
                give(index, place)
                break
        else:
            waiting[index] = candidates[min(found.depth, len(found.parts)) - 1 :]
    for attempt in count():
        if not waiting:
            break
        wanted = Counter(_key(candidates[attempt]) for candidates in waiting.values())
        for index, candidates in list(waiting.items()):
            key = _key(place := candidates[attempt])
            free = wanted[key] == 1 and key not in taken and not (resumed and _is_held(folder, place))
            if free or attempt == len(candidates) - 1:
                give(index, place)
                del waiting[index]
    return [(found, places[index]) for index, (found, _) in enumerate(jobs)]


def _distinct(models: Sequence[ModelFile]) -> list[tuple[ModelFile, str]]:
    """Each job with its output's suffix. A model that two arguments name is converted once."""
    jobs: dict[tuple[str, str], tuple[ModelFile, str]] = {}
    suffix_for = cache(output_suffix)
    for found in models:
        options = found.options
        template = like if isinstance(like := options.get("like"), str) else None
        suffix = "" if found.output else suffix_for(options["format"], template)
        first, _ = jobs.setdefault((found.model, found.output or suffix), (found, suffix))
        if first.options != options:
            raise ConfigError(
                f"{found.where}: {first.where} also converts {found.model}; give each job its own `output`"
            )
    return list(jobs.values())


def _candidates(found: ModelFile, suffix: str, identity: str) -> list[str]:
    """The name under more and more of the model's folders; then, for names that look alike, with a code."""
    stem = os.path.splitext(found.parts[-1])[0]
    # A model must not take the name of another's shard.
    parts = (*found.parts[:-1], _SHARD_NUMBER.sub(r"-\1_of_\2", stem + suffix))
    coded = "/".join((*parts[-found.depth : -1], f"{stem}-{identity[:8]}{suffix}"))
    return [*("/".join(parts[-depth:]) for depth in range(1, len(parts) + 1)), coded]


def _key(place: str) -> str:
    """Equal for paths that some file system takes for the same, and for an output and its shards."""
    return without_shard_number(normalize("NFC", place).casefold())


def without_shard_number(path: str) -> str:
    return _SHARD_NUMBER.sub("", path)


def _record(folder: str, place: str) -> records.Record | None:
    try:
        return records.read(folder, place)
    except OutputError:  # The job reports it.
        return None


def _holder(folder: str, place: str) -> str | None:
    record = _record(folder, place)
    return record.model if record else None


def _is_held(folder: str, place: str) -> bool:
    record = _record(folder, place)
    return record is not None and bool(record.existing(os.path.join(folder, place)))
