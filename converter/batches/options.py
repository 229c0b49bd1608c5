"""A job's options: checked once, before any job runs, and put in one spelling."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from converter.errors import ConfigError
from converter.mapping.config import Config, load_config
from converter.mapping.config.loading import find_config
from converter.writers import find_writer, writer_for_path

_DEFAULT_FORMAT = "safetensors"
# Keras chooses how to read a file by this ending.
_KERAS_SUFFIX = ".weights.h5"


def checked(options: Mapping[str, Any], output: str | None = None) -> dict[str, Any]:
    """`convert`'s arguments as plain data, with absolute paths. `format` is set unless `output` tells it."""
    flags = {name: value for name, value in options.items() if value is not None}
    source, like = flags.pop("config", None), flags.pop("like", None)
    if isinstance(source, Config):
        raise ConfigError("a batch needs its config as a path, a shipped config's name or a dict")
    config = load_config(source, **flags)
    result = {name: getattr(config, name) for name in flags}
    if "dtype" in result:
        result["dtype"] = result["dtype"].name
    if isinstance(source, Mapping):
        result["config"] = dict(source)
    elif source is not None:
        result["config"] = os.path.abspath(find_config(os.fspath(source)))
    if like is not None:
        result["like"] = os.path.abspath(like)
        if not os.path.exists(like):
            raise ConfigError(f"{os.fspath(like)}: there is no such template")
    if output is not None and not config.format:
        writer_for_path(output)
    else:
        result["format"] = config.format or _DEFAULT_FORMAT
        find_writer(result["format"])
    return result


def output_suffix(format: str, like: str | None) -> str:
    suffix = find_writer(format).suffixes[0]
    like_keras = like is not None and like.lower().endswith(_KERAS_SUFFIX)
    return _KERAS_SUFFIX if suffix == ".h5" and like_keras else suffix
