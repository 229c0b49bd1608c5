"""Finds a config by path or by shipped name, and lays options over it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from converter.errors import ConfigError
from converter.mapping.config.model import Config
from converter.text import suggestion

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Config

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# A wheel has the configs inside the package, and a checkout has them beside it.
_SHIPPED_FOLDERS = (os.path.join(_PACKAGE, "configs"), os.path.join(os.path.dirname(_PACKAGE), "configs"))


def load_config(
    source: ConfigSource | None, layout_name: Callable[[str], str] = str, /, **options: object
) -> Config:
    """Options that are not None override the config. `layout_name` checks a layout, and undoes an alias."""
    given = {name: value for name, value in options.items() if value is not None}
    if source is None and not given:
        return Config()
    from converter.mapping.config.document import Item
    from converter.mapping.config.schema import option_keys, read_config

    if source is None or isinstance(source, Config):
        config = source or Config()
    elif isinstance(source, Mapping):
        config = read_config(Item.of(source, "config"), None, layout_name)
    else:
        from converter.mapping.config.yaml_text import read_file

        path = find_config(os.fspath(source))
        config = read_config(read_file(path), path, layout_name)
    texts = {name: Item(str(getattr(value, "__name__", value)), name) for name, value in given.items()}
    merged = config._replace(**Item(texts, "").fields(option_keys(layout_name)))
    if config.tensors and config.layout not in (None, merged.layout):
        raise ConfigError(
            f"{config.where}: its `tensors` are laid out for {config.layout}, and not for {merged.layout}"
        )
    return merged


def find_config(name: str) -> str:
    if os.path.exists(name) and not os.path.isdir(name):
        return name
    shipped = shipped_configs()
    if found := shipped.get(name.lower().removesuffix(".yaml")):
        return found
    hint = suggestion(name, shipped) or f" ({', '.join(shipped)})"
    raise ConfigError(f"{name}: there is no such config file, and no shipped config of that name{hint}")


def shipped_configs() -> dict[str, str]:
    folder = next(filter(os.path.isdir, _SHIPPED_FOLDERS))
    names = sorted(name for name in os.listdir(folder) if name.endswith(".yaml"))
    return {name.removesuffix(".yaml"): os.path.join(folder, name) for name in names}
