"""A config as a tree of text, in which every value knows its line. Types are the schema's business."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from converter.errors import ConfigError
from converter.text import suggestion

T = TypeVar("T")

MAX_BYTES = 32 << 20
MAX_DEPTH = 32
# Under `tensors`, each operand of an operand takes several levels.
_MAX_DEPTH_OF_TENSORS = 96


def depth_limit(key: object, depth: int, limit: int) -> int:
    """The limit for the value of a key at this depth, where the mapping's own is `limit`."""
    return _MAX_DEPTH_OF_TENSORS if (key, depth) == ("tensors", 0) else limit


class Item:
    """A scalar's text, a list, a mapping, or None where nothing was written."""

    __slots__ = ("value", "where", "weight", "is_quoted")

    def __init__(self, value: str | list[Item] | dict[str, Item] | None, where: str) -> None:
        self.value = value
        self.where = where
        # How many values this stands for, with aliases expanded.
        self.weight = 1
        self.is_quoted = False

    @classmethod
    def of(cls, value: Any, where: str, depth: int = 0, limit: int = MAX_DEPTH) -> Item:
        """The tree for Python data."""
        if depth > limit:
            raise ConfigError(f"{where}: nesting is deeper than the limit of {limit}")
        if isinstance(value, Mapping):
            children = {
                str(key): cls.of(item, f"{where}[{key!r}]", depth + 1, depth_limit(key, depth, limit))
                for key, item in value.items()
            }
            return cls(children, where)
        if isinstance(value, list | tuple):
            items = [cls.of(item, f"{where}[{at}]", depth + 1, limit) for at, item in enumerate(value)]
            return cls(items, where)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        return cls(
            None if value is None else str(value.__name__ if isinstance(value, type) else value), where
        )

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    def text(self) -> str:
        if isinstance(self.value, str) and self.value:
            return self.value
        if isinstance(self.value, dict) and self.value and all(v.value is None for v in self.value.values()):
            pattern = f"{{{', '.join(self.value)}}}"
            raise self.error(f'YAML reads {pattern} as a mapping; put the pattern in quotes: "{pattern}"')
        raise self.error(f"expected one value, but found {self._found()}")

    def parsed(self, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.text())
        except ValueError as error:
            raise self.error(str(error)) from error

    def items(self) -> list[Item]:
        """A list's items. Anything else counts as a list of one, or of none."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]

    def mapping(self) -> dict[str, Item]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            remedy = "; add a space after `:`" if isinstance(self.value, str) and ":" in self.value else ""
            raise self.error(f"expected `key: value` pairs, but found {self._found()}{remedy}")
        return self.value

    def fields(self, readers: Mapping[str, Callable[[Item], Any]]) -> dict[str, Any]:
        """Read each key with its reader, and raise every problem together."""
        found = {}
        with collecting() as attempt:
            for key, item in self.mapping().items():
                name = key.lower().replace("-", "_")
                with attempt:
                    if name not in readers:
                        hint = suggestion(name, readers) or f"; the keys here are {', '.join(readers)}"
                        raise item.error(
                            f"unknown key {key!r}{'; add a space after `:`' if ':' in key else hint}"
                        )
                    if name in found:
                        raise item.error(f"the key {key!r} appears twice")
                    found[name] = readers[name](item)
        return found

    def each(self, read: Callable[[Item], T]) -> tuple[T, ...]:
        """Read every item, and raise every problem together."""
        results = []
        with collecting() as attempt:
            for item in self.items():
                with attempt:
                    results.append(read(item))
        return tuple(results)

    def _found(self) -> str:
        if isinstance(self.value, list | dict):
            return "a list" if isinstance(self.value, list) else "a mapping"
        return repr(self.value[:80]) if self.value else "nothing"


def scalar(parse: Callable[[str], T]) -> Callable[[Item], T]:
    return lambda item: item.parsed(parse)


class _Attempt:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, ConfigError):
            self.problems += error.problems
        return isinstance(error, ConfigError)


@contextmanager
def collecting() -> Iterator[_Attempt]:
    """Gives `attempt`. A ConfigError inside `with attempt:` is held back, and all are raised at the end."""
    attempt = _Attempt()
    yield attempt
    if attempt.problems:
        raise ConfigError(*dict.fromkeys(attempt.problems))
