"""From folders, globs, files and addresses to the models that they name."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from converter import hub
from converter.errors import ConfigError

_WILDCARD = re.compile(r"[*?[]")


class ModelFile(NamedTuple):
    """A model to convert.

    Attributes:
        parts: the folders that lead to it, and its file name.
        depth: how many of the last parts its output mirrors.
        where: what asked for it, for messages.
        output: the place that a job list gives it.
        problem: for a folder that stands in for the models in it, why it cannot be read.
    """

    model: str
    parts: tuple[str, ...]
    depth: int
    where: str
    options: dict[str, Any]
    output: str | None = None
    problem: str | None = None


def find_models(
    source: str, options: dict[str, Any], base: str = "", under_own_name: bool = False
) -> list[ModelFile]:
    """`source` is relative to `base`. A missing file is returned too, so that it fails alone."""
    if hub.is_address(source):
        address = hub.parse(source)
        parts = (*address.repo.split("/"), *address.path.split("/"))
        return [ModelFile(source, parts, len(parts), source, options)]
    path = os.path.join(base, source)
    problems: dict[str, str] = {}
    if os.path.isdir(path):
        root, models = path, list(_models_under(path, problems))
        if problem := problems.get(os.path.abspath(path)):
            raise ConfigError(problem)
    elif _WILDCARD.search(source) and not os.path.lexists(path):
        root, models = os.path.join(base, _fixed_folder(source)), list(_matches(source, base, problems))
    else:
        root, models = os.path.dirname(path), [path]
    if not models and not problems:
        raise ConfigError(f"{path}: no ONNX models were found")
    root_depth = len(PurePath(os.path.abspath(root)).parts) - under_own_name
    found = []
    for model in sorted({os.path.abspath(model) for model in models} | problems.keys()):
        parts = PurePath(model).parts
        depth = max(len(parts) - root_depth, 1)
        found.append(ModelFile(model, parts[1:], depth, source, options, problem=problems.get(model)))
    return found


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _models_under(root: str, problems: dict[str, str]) -> Iterator[str]:
    """A folder that cannot be read goes into `problems`."""

    def note(error: OSError) -> None:
        folder = os.path.abspath(error.filename)
        problems[folder] = f"{folder}: the folder cannot be read: {error.strerror}"

    for folder, subfolders, names in os.walk(root, onerror=note):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names if _is_model(name) and name[0] != ".")


def _fixed_folder(pattern: str) -> str:
    """The folder before the first wildcard. It does not depend on what matches."""
    return os.path.dirname(_WILDCARD.split(pattern)[0])


def _matches(pattern: str, base: str, problems: dict[str, str]) -> Iterator[str]:
    suffix = os.path.splitext(pattern)[1]
    spells_suffix = bool(suffix) and not _WILDCARD.search(suffix)
    for match in glob.iglob(pattern, root_dir=base or None, recursive=True):
        path = os.path.join(base, match)
        if os.path.isdir(path):
            yield from _models_under(path, problems)
        elif spells_suffix or _is_model(path):
            yield path
