"""Finds a `config.json`, and reads from it only what describes a model."""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple

from converter import hub
from converter.checkpoints import is_checkpoint_path
from converter.errors import ConfigError, ModelError

CONFIG_NAME = "config.json"
_MOST_BYTES = 16 << 20
_MOST_LAYERS = 10_000
_OTHER_JSON = (".index.json", ".weights.json")
# What names code, a kernel or other files, or says how the original's weights were stored.
_UNREAD = re.compile(
    r"_.*|auto_map|attribute_map|custom_pipelines|trust_remote_code|.*_implementation.*|use_\w*kernels"
    r"|kernel_config|(quantization|compression)_config|.*name_or_path|transformers_weights|checkpoint_path"
    r"|pretrained|use_pretrained_backbone|(torch_)?dtype|configuration_files"
)
# Under these keys are the user's own words, and not settings.
_LABELS = ("id2label", "label2id")
_DIFFUSERS_CLASS = "_class_name"


class Pretrained(NamedTuple):
    """`classes` are the names that the config gives, which may be anything."""

    label: str
    path: str
    library: str
    classes: list[str]
    settings: dict[str, Any]
    layout: str = "pytorch"


def names_config(like: object, to_folder: bool) -> bool:
    """A folder that also holds weights is a template, unless the output is a folder."""
    if not isinstance(like, str | os.PathLike):
        return False
    path: str = os.fspath(like)
    if hub.is_address(like):
        return True
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, CONFIG_NAME)) and (to_folder or not is_checkpoint_path(path))
    return path.lower().endswith(".json") and not path.lower().endswith(_OTHER_JSON)


def config_path(like: str) -> str:
    """Of a repository on the hub, only this file is downloaded."""
    if not hub.is_address(like):
        return os.path.join(like, CONFIG_NAME) if os.path.isdir(like) else like
    is_file = like.endswith(".json") and like.removeprefix(hub.PREFIX).count("/") > 1
    try:
        address = hub.parse(like if is_file else f"{like.rstrip('/')}/{CONFIG_NAME}")
    except ModelError:
        raise ConfigError(f"{like}: expected hf://owner/repo, or hf://owner/repo@revision/folder") from None
    return hub.download(address)


def read_config(like: str) -> Pretrained:
    path = config_path(like)
    label = like if hub.is_address(like) else path
    try:
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ConfigError(f"{label}: a config may have at most {_MOST_BYTES:,} bytes")
        table = json.loads(text)
        settings = _described(table, label)
    except OSError as error:
        raise ConfigError(f"{label}: cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{label}: this is not valid JSON: {error}") from error
    if isinstance(table, dict) and isinstance(table.get("model_type"), str):
        named = table.get("architectures")
        classes = [name for name in named if isinstance(name, str)] if isinstance(named, list) else []
        return Pretrained(label, path, "transformers", classes, settings)
    if isinstance(table, dict) and isinstance(table.get(_DIFFUSERS_CLASS), str):
        return Pretrained(label, path, "diffusers", [table[_DIFFUSERS_CLASS]], settings)
    raise ConfigError(
        f"{label}: this is no model's config: it has neither transformers' `model_type` "
        f"nor diffusers' `{_DIFFUSERS_CLASS}`"
    )


def _described(value: Any, label: str) -> Any:
    if isinstance(value, list):
        return [_described(item, label) for item in value]
    if not isinstance(value, dict):
        return value
    table = {key: item for key, item in value.items() if not _UNREAD.fullmatch(key)}
    if table.get("backbone_config"):
        table.pop("backbone", None)
    for key, item in table.items():
        if key in ("backbone", "architecture") and isinstance(item, str) and re.search(r"[/\\:]", item):
            raise ConfigError(
                f"{label}: its `{key}` is the address {item!r}, and only the config itself is read; "
                "describe that model in the config, as `backbone_config` does"
            )
        if re.search(r"layers?$|layers_per", key) and isinstance(item, int) and item > _MOST_LAYERS:
            raise ConfigError(f"{label}: `{key}` is {item:,}, and the limit is {_MOST_LAYERS:,}")
    return {key: item if key in _LABELS else _described(item, label) for key, item in table.items()}
