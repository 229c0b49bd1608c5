"""Config data as YAML, with the evidence for each layer in a comment."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converter.text import printable


def layer_line(selector: str, setting: Mapping[str, Any], comment: str) -> str:
    short = setting["name"] if list(setting) == ["name"] else setting
    return f"  {as_flow(selector)}: {as_flow(short)}  # {printable(comment)}"


def as_yaml(data: Mapping[str, Any], evidence: Mapping[str, str], heading: str) -> str:
    return "\n".join(_lines(data, evidence, heading)) + "\n"


def _lines(data: Mapping[str, Any], evidence: Mapping[str, str], heading: str) -> Iterator[str]:
    yield f"# {printable(heading)}"
    yield from (f"{key}: {as_flow(value)}" for key, value in data.items() if key not in ("layers", "rules"))
    yield "layers:"
    for selector, setting in data["layers"].items():
        yield layer_line(selector, setting, evidence[selector])
    if data["rules"]:
        yield "rules:"
        yield from (f"  - {as_flow(rule)}" for rule in data["rules"])


def as_flow(value: Any) -> str:
    """PyYAML writes no comments, so the little that is needed is written here."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {as_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_flow, value))}]"
    is_plain = isinstance(value, str) and value != "null" and re.fullmatch(r"\w[\w./#-]*", value, re.ASCII)
    return str(value) if is_plain else json.dumps(value)


def tie_message(lines: Sequence[str]) -> str:
    heading = "these fit in more than one way. Check each line, and put them in a config for -c:"
    return "\n".join([heading, "layers:", *lines])
