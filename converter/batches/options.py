"""A job's options: checked once, before any job runs, and put in one spelling."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from converter import hub
from converter.api.factories import Factory
from converter.errors import ConfigError
from converter.frameworks import adapt, layout_name
from converter.mapping.config import Config, load_config
from converter.mapping.config.loading import find_config
from converter.writers import find_writer, writer_for_path

_DEFAULT_FORMAT = "safetensors"
_FOR_A_TARGET = ("inputs", "shapes", "outputs", "allow_missing", "proof")
# Keras chooses how to read a file by this ending.
_KERAS_SUFFIX = ".weights.h5"


class ConfigText(NamedTuple):
    """A config file as it was when the batch began. A pipe can be read only once."""

    path: str
    data: bytes

    @classmethod
    def read(cls, name: str) -> ConfigText:
        from converter.mapping.config.document import MAX_BYTES

        path = find_config(name)
        try:
            with open(path, "rb") as file:
                return cls(path, file.read(MAX_BYTES + 1))
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from error

    def config(self) -> Config:
        from converter.mapping.config.schema import read_config
        from converter.mapping.config.yaml_text import read_text

        return read_config(read_text(self.data, self.path), self.path, layout_name)


def with_config_read(options: Mapping[str, Any]) -> dict[str, Any]:
    source = options.get("config")
    if isinstance(source, str | os.PathLike):
        source = ConfigText.read(os.fspath(source))
    return {**options, "config": deepcopy(dict(source)) if isinstance(source, Mapping) else source}


def checked(options: Mapping[str, Any], output: str | None = None) -> dict[str, Any]:
    """`convert`'s arguments as plain data, with absolute paths. `format` is set unless `output` tells it.

    A config file must have been read already.
    """
    flags = {name: value for name, value in options.items() if value is not None}
    source, like = flags.pop("config", None), flags.pop("like", None)
    for_target = {name: flags.pop(name) for name in _FOR_A_TARGET if name in flags}
    if isinstance(source, Config):
        raise ConfigError("a batch needs its config as a path, a shipped config's name or a dict")
    config = load_config(source.config() if isinstance(source, ConfigText) else source, layout_name, **flags)
    result = {name: getattr(config, name) for name in flags} | for_target
    if "dtype" in result:
        result["dtype"] = result["dtype"].name
    if isinstance(source, Mapping):
        result["config"] = dict(source)
    elif source is not None:
        result["config"] = source._replace(path=os.path.abspath(source.path))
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
    return adapt(like).model


def _existing(path: str | os.PathLike[str], what: str) -> str:
    if not os.path.exists(path):
        raise ConfigError(f"{os.fspath(path)}: there is no such {what}")
    return os.path.abspath(path)
