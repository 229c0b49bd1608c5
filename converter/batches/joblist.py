"""The YAML job list: `defaults` and `jobs`, or just the list of jobs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from converter import hub
from converter.batches.finding import ModelFile, find_models
from converter.batches.options import ConfigText, checked
from converter.errors import WeightportError
from converter.frameworks import layout_name
from converter.mapping.config.document import Item
from converter.mapping.config.loading import shipped_configs
from converter.mapping.config.schema import option_keys, read_config
from converter.mapping.config.yaml_text import read_file
from converter.paths import expanded, native


def read_job_list(path: str, flags: Mapping[str, Any]) -> list[ModelFile]:
    """A job's own keys override `flags`, which override the list's `defaults`."""
    base = os.path.dirname(path)
    read_once = cache(ConfigText.read)
    keys = {
        "config": lambda item: _config(item, base, read_once),
        # A path object is never taken for the name of code. A config.json only chooses an installed class.
        "like": lambda item: item.text() if hub.is_address(item.text()) else Path(base, _path(item)),
        **option_keys(layout_name),
    }
    job_keys = {"model": _path, "output": _output, **keys}
    root = read_file(path)
    sections: dict[str, Any] = (
        {"jobs": root}
        if isinstance(root.value, list)
        else root.fields({"defaults": lambda item: item.fields(keys), "jobs": lambda item: item})
    )
    if "jobs" not in sections or not sections["jobs"].items():
        raise root.error("the list has no `jobs`")
    inherited = {**sections.get("defaults", {}), **flags}
    known: dict[str, dict[str, Any]] = {}

    def read_job(item: Item) -> list[ModelFile]:
        own = item.fields(job_keys) if isinstance(item.value, dict) else {"model": _path(item)}
        source, output = own.pop("model", None), own.pop("output", None)
        if source is None:
            raise item.error("a job needs a `model`")
        try:
            named = {name: v.path if isinstance(v, ConfigText) else v for name, v in own.items()}
            if (key := repr((named, output and os.path.splitext(output)[1]))) not in known:
                known[key] = checked(inherited | own, output)
            models = find_models(source, known[key], base)
        except WeightportError as error:
            raise item.error(str(error)) from error
        if output and len(models) > 1:
            raise item.error(f"`output` names one file, but {source!r} has {len(models)} models")
        return [found._replace(where=item.where, output=output) for found in models]

    return [found for models in sections["jobs"].each(read_job) for found in models]


def _path(item: Item) -> str:
    return expanded(item.text())


def _config(item: Item, base: str, read: Callable[[str], ConfigText]) -> Any:
    if isinstance(item.value, dict):
        read_config(item, None, layout_name)  # Only here do its errors have lines.
        return _plain(item)
    path = os.path.join(base, _path(item))
    shipped = shipped_configs().get(item.text().lower().removesuffix(".yaml"))
    try:
        return read(shipped if shipped and not os.path.isfile(path) else os.path.abspath(path))
    except WeightportError as error:
        raise item.error(str(error)) from error


def _plain(item: Item) -> Any:
    if isinstance(item.value, dict):
        return {key: _plain(child) for key, child in item.value.items()}
    return [_plain(child) for child in item.value] if isinstance(item.value, list) else item.value


def _output(item: Item) -> str:
    parts = [part for part in item.text().replace("\\", "/").split("/") if part != "."]
    if (
        not parts
        or parts[0] == "~"
        or any(not part.strip(". ") or ":" in part or "\0" in part for part in parts)
    ):
        raise item.error(f"`output` must name a file inside the output folder, not {item.text()!r}")
    return native("/".join(parts))
