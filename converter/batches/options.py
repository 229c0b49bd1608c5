"""A job's options: checked once, before any job runs, and put in one spelling."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from converter import hub
from converter.api.factories import Factory
from converter.errors import ConfigError
from converter.mapping.config import Config, load_config
from converter.mapping.config.loading import find_config
from converter.writers import find_writer, writer_for_path

_DEFAULT_FORMAT = "safetensors"
_FOR_A_TARGET = ("inputs", "shapes", "outputs", "allow_missing", "proof")
# Keras chooses how to read a file by this ending.
_KERAS_SUFFIX = ".weights.h5"


def checked(options: Mapping[str, Any], output: str | None = None) -> dict[str, Any]:
    """`convert`'s arguments as plain data, with absolute paths. `format` is set unless `output` tells it."""
    flags = {name: value for name, value in options.items() if value is not None}
    source, like = flags.pop("config", None), flags.pop("like", None)
    for_target = {name: flags.pop(name) for name in _FOR_A_TARGET if name in flags}
    if isinstance(source, Config):
        raise ConfigError("a batch needs its config as a path, a shipped config's name or a dict")
    config = load_config(source, **flags)
    result = {name: getattr(config, name) for name in flags} | for_target
    if "dtype" in result:
        result["dtype"] = result["dtype"].name
    if isinstance(source, Mapping):
        result["config"] = dict(source)
    elif source is not None:
        result["config"] = os.path.abspath(find_config(os.fspath(source)))
    if like is not None:
        result["like"] = _target(like)
    if isinstance(inputs := result.get("inputs"), str | os.PathLike):
        result["inputs"] = _existing(inputs, "file of inputs")
    if output is not None and not config.format:
        writer_for_path(output)
    else:
        result["format"] = config.format or _DEFAULT_FORMAT
        find_writer(result["format"])
    return result


def is_live(like: object) -> bool:
    return like is not None and not isinstance(like, str | os.PathLike | Factory)


def output_suffix(format: str, template: str | None) -> str:
    suffix = find_writer(format).suffixes[0]
    like_keras = template is not None and template.lower().endswith(_KERAS_SUFFIX)
    return _KERAS_SUFFIX if suffix == ".h5" and like_keras else suffix


def _target(like: Any) -> object:
    """A Factory, a live model, or as text, the path or the address of a template or a config."""
    if factory := Factory.named_by(like):
        if factory.code.endswith(".py"):
            _existing(factory.code, "file")
        return factory
    if hub.is_address(like):
        return like
    if not is_live(like):
        return _existing(like, "template")
    from converter.frameworks.adapting import adapt

    return adapt(like).model


def _existing(path: str | os.PathLike[str], what: str) -> str:
    if not os.path.exists(path):
        raise ConfigError(f"{os.fspath(path)}: there is no such {what}")
    return os.path.abspath(path)
