"""Finds a writer by name or by suffix, among ours and the installed plugins."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from converter.errors import ConfigError
from converter.writers.protocol import Writer

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

# Ours are listed here and not as entry points, because looking those up takes longer than a small job.
_BUILT_IN = {
    "safetensors": ("SafetensorsWriter", (".safetensors",)),
    "npz": ("NpzWriter", (".npz",)),
    "hdf5": ("Hdf5Writer", (".h5", ".hdf5")),
}


def find_writer(name: str) -> Writer:
    wanted = name.lower().lstrip(".")
    for module, (class_name, suffixes) in _BUILT_IN.items():
        if wanted == module or f".{wanted}" in suffixes:
            writer: Writer = getattr(importlib.import_module(f"converter.writers.{module}"), class_name)()
            return writer
    for plugin in _plugins():
        if plugin.name.lower() == wanted:
            try:
                loaded: Writer = plugin.load()()
            except Exception as error:  # Third-party code can fail in any way.
                raise ConfigError(f"the plugin for the format {name!r} does not load: {error!r}") from error
            return loaded
    raise ConfigError(f"unknown format {name!r}; the formats are {', '.join(_format_names())}")


def writer_for_path(path: str) -> Writer:
    for name, (_, suffixes) in _BUILT_IN.items():
        if path.lower().endswith(suffixes):
            return find_writer(name)
    for plugin in _plugins():
        if path.lower().endswith(tuple((writer := find_writer(plugin.name)).suffixes)):
            return writer
    if path.lower().endswith(".keras"):
        raise ConfigError(f"{path}: a .keras file also holds the model's code; name the output .weights.h5")
    if path.lower().endswith((".pt", ".pth")):
        raise ConfigError(
            f"{path}: weightport writes no pickles; name the output .safetensors, "
            "and read it with safetensors.torch.load_file"
        )
    formats = ", ".join(_format_names())
    raise ConfigError(f"{path}: the suffix does not tell the format; change it, or pass --format ({formats})")


def _format_names() -> list[str]:
    return [*_BUILT_IN, *sorted(_plugins().names)]


def _plugins() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points(group="weightport.writers")
