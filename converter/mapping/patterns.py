"""Name patterns: `{x}` is one segment, `{i:int}` digits, `{x:**}` anything, and `regex:` the escape hatch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache

from converter.errors import ConfigError

REGEX_PREFIX = "regex:"

_KINDS = {"": r"[^./]+", "int": r"[0-9]+", "**": r".*"}
_TOKEN = re.compile(r"\{\{|\}\}|\{(\w+)(?::([^{}]*))?\}|[{}]")


class Pattern:
    """Matches whole names. Raises ValueError if `text` is malformed.

    `prefix` is the literal text that every match starts with.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        if text.startswith(REGEX_PREFIX):
            self._regex = _compile(text.removeprefix(REGEX_PREFIX).strip())
            self.prefix = ""
            self.captures = [*self._regex.groupindex, *map(str, range(1, self._regex.groups + 1))]
            return
        self._parts = list(_parse(text))
        self.prefix = self._parts[0][0]
        self.captures = list(dict.fromkeys(name for _, name, _ in self._parts if name))
        for _, name, kind in self._parts:
            if kind not in _KINDS:
                raise ValueError(
                    f"{{{name}:{kind}}} is no capture; use {{{name}}}, {{{name}:int}} or {{{name}:**}}"
                )

    def match(self, name: str) -> dict[str, str] | None:
        """The captures, or None if the name does not match."""
        if self.text.startswith(REGEX_PREFIX):
            match = self._regex.fullmatch(name)
            if match is None:
                return None
            return match.groupdict("") | {str(n): group for n, group in enumerate(match.groups(""), start=1)}
        if not self.captures:
            return {} if name == self.prefix else None
        match = self._regex.fullmatch(name, len(self.prefix)) if name.startswith(self.prefix) else None
        return match and dict(zip(self.captures, match.groups()))

    def fill(self, captures: Mapping[str, str]) -> str:
        return "".join(literal + captures[name] if name else literal for literal, name, _ in self._parts)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        # Without the prefix, rules that differ only in a layer number share one compiled expression.
        pieces, seen = [], set()
        for position, (literal, name, kind) in enumerate(self._parts):
            pieces.append(re.escape(literal) if position else "")
            if name:
                group = f"g{self.captures.index(name)}"
                pieces.append(f"(?P={group})" if name in seen else f"(?P<{group}>{_KINDS[kind]})")
                seen.add(name)
        return _compile("".join(pieces))


def is_allowed(key: str, patterns: Iterable[str]) -> bool:
    """Whether an `allow_missing` pattern, a shell's or a config's, covers the key or a module above it."""
    from fnmatch import fnmatchcase

    paths = [key, *(key[: separator.start()] for separator in re.finditer("[./]", key))]
    return any(
        path == text or fnmatchcase(path, text) or _allowance(text).match(path) is not None
        for text in ([patterns] if isinstance(patterns, str) else patterns)
        for path in paths
    )


@lru_cache(maxsize=1024)
def _allowance(text: str) -> Pattern:
    try:
        return Pattern(text)
    except ValueError as error:
        raise ConfigError(f"--allow-missing: {error}") from error


def _parse(text: str) -> Iterator[tuple[str, str, str]]:
    """(literal text, the capture after it, that capture's kind); the last has no capture."""
    literal, position = "", 0
    for token in _TOKEN.finditer(text):
        literal += text[position : token.start()]
        position = token.end()
        if token[1]:
            yield literal, token[1], (token[2] or "").strip()
            literal = ""
        elif len(token[0]) == 2:
            literal += token[0][0]
        else:
            raise ValueError(
                f"{text!r} has a stray {token[0]!r}; a capture is {{name}}, and a brace is doubled"
            )
    yield literal + text[position:], "", ""


def _compile(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{expression!r} is not a regular expression: {error}") from error
