"""YAML or JSON text to a tree of items, within limits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml

from converter.errors import ConfigError
from converter.mapping.config.document import MAX_BYTES, MAX_DEPTH, Item, depth_limit

MAX_ALIASED_VALUES = 200_000

_CHARACTERS_PER_VALUE = 100
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


def read_file(path: str) -> Item:
    try:
        with open(path, "rb") as file:
            return read_text(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error


def read_text(data: bytes, label: str) -> Item:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{label}: the file is past the limit of {MAX_BYTES:,} bytes for a config")
    try:
        return _Builder(yaml.parse(data, _LOADER), label).document()
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_problem(error, data, label)) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{label}: this is not UTF-8 text: {str(error).splitlines()[0]}") from error


class _Builder:
    """Builds from events and not with `compose`, which recurses in C and has no limits."""

    def __init__(self, events: Iterator[Any], label: str) -> None:
        self._events = events
        self._label = label
        self._anchors: dict[str, Item] = {}
        self._aliased = 0

    def document(self) -> Item:
        found = [self._item(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        found = [item for item in found if item.value is not None]
        if len(found) > 1:
            raise found[1].error("a second YAML document starts here; keep one")
        if not found:
            raise ConfigError(f"{self._label}: the file is empty")
        return found[0]

    def _item(self, event: Any, depth: int, limit: int = MAX_DEPTH) -> Item:
        item = Item(None, f"{self._label}:{event.start_mark.line + 1}")
        if isinstance(event, yaml.ScalarEvent):
            item.value = event.value if event.style or event.value not in ("", "~", "null") else None
            item.is_quoted = bool(event.style)
            item.weight += len(event.value) // _CHARACTERS_PER_VALUE
        elif isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", item)
        elif depth >= limit:
            raise item.error(f"nesting is deeper than the limit of {limit}")
        else:
            children: list[Item] = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                key = children[-1].value if len(children) % 2 else None
                children.append(self._item(child, depth + 1, depth_limit(key, depth, limit)))
            item.weight += sum(child.weight for child in children)
            item.value = children if isinstance(event, yaml.SequenceStartEvent) else _mapping(children)
        if event.anchor:
            self._anchors[event.anchor] = item
        return item

    def _alias(self, anchor: str, here: Item) -> Item:
        if anchor not in self._anchors:
            raise here.error(
                f"the alias *{anchor} refers to no earlier anchor; if it is a name, put it in quotes"
            )
        target = self._anchors[anchor]
        self._aliased += target.weight
        if self._aliased > MAX_ALIASED_VALUES:
            raise here.error(f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values")
        here.value, here.weight = target.value, target.weight
        return here


def _mapping(children: list[Item]) -> dict[str, Item]:
    merged: dict[str, Item] = {}
    own: dict[str, Item] = {}
    for key, value in zip(children[::2], children[1::2]):
        name = key.text()
        if name == "<<" and not key.is_quoted:
            for base in value.items():
                merged = base.mapping() | merged
        elif name in own:
            raise key.error(f"the key {name!r} appears twice; the first is at {own[name].where}")
        else:
            value.where = key.where
            own[name] = value
    return merged | own


def _syntax_problem(error: yaml.MarkedYAMLError, data: bytes, label: str) -> str:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    line = b"".join(data.splitlines()[number : number + 1])
    unquoted = re.sub(rb"\"[^\"]*\"|'[^']*'", b"", line)
    if b"\t" in unquoted:
        remedy = "YAML does not allow a tab here; indent with spaces"
    elif re.search(rb"\{\w+(:\S+?)?\}", unquoted):
        remedy = 'put the pattern in quotes, as in "{x}.weight"'
    elif re.search(rb"[\s\[]\*", unquoted):
        remedy = '`*` is no wildcard; use a quoted pattern, as in "{x:**}.weight"'
    elif re.search(rb'"[^"]*\\', line):
        remedy = "put text with backslashes in single quotes"
    else:
        opened = error.context_mark
        remedy = (
            f"{error.context} from line {opened.line + 1}"
            if opened
            else "check the indentation and the colons"
        )
    return f"{label}:{number + 1}: not valid YAML ({error.problem}); {remedy}"
