"""Config data as YAML. PyYAML writes no comments, so the little that is needed is written here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from converter.errors import ConfigError
from converter.mapping.config.document import MAX_BYTES
from converter.text import printable

_PLAIN = re.compile(r"[A-Za-z_][\w./#-]*", re.ASCII)
# Other YAML readers take these for something other than text.
_RESERVED = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}
_LONGEST_SIMPLE_KEY = 1000


def as_yaml(data: Mapping[str, Any], comments: Mapping[str, str], heading: str) -> str:
    """One line for each of the `tensors`, with its comment."""
    text = "\n".join(_lines(data, comments, heading)) + "\n"
    if len(text.encode()) > MAX_BYTES:
        longest = max(data["tensors"], key=lambda name: len(_flow(data["tensors"][name])))
        raise ConfigError(
            f"the config would be past the limit of {MAX_BYTES:,} bytes, and {longest!r} is its longest; "
            "write the weights with `convert --like` instead"
        )
    return text


def _lines(data: Mapping[str, Any], comments: Mapping[str, str], heading: str) -> Iterator[str]:
    yield f"# {printable(heading)}"
    yield from (f"{key}: {_flow(value)}" for key, value in data.items() if key != "tensors")
    yield "tensors:"
    for name, description in data["tensors"].items():
        key = _flow(name)
        if len(key.encode()) > _LONGEST_SIMPLE_KEY:
            key = f"? {key}\n  "
        comment = f"  # {printable(comments[name])}" if comments.get(name) else ""
        yield f"  {key}: {_flow(description)}{comment}"


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) and value.lower() not in _RESERVED else _quoted(value)
    if isinstance(value, float):
        text = repr(float(value))
        return text.replace("inf", ".inf").replace("nan", ".nan")
    return str(value).lower()


def _quoted(text: str) -> str:
    # Python's escapes are YAML's too. JSON's pairs of surrogates are not.
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
