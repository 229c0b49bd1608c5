"""Columns and wrapped lists that fit the terminal. Output to a pipe or a file is never shortened."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence

from converter.text import elide, printable

_GAP = "  "
_USUAL_WIDTH = 80
_SHORTEST_NAME = 32


def terminal_width() -> int | None:
    if not (sys.stdout and sys.stdout.isatty()):
        return None
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or _USUAL_WIDTH
    except OSError:
        return _USUAL_WIDTH


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


def fitted(text: str, used: int = 0) -> str:
    """Shorten text to what is left of a terminal's line."""
    text, width = printable(text), terminal_width()
    return elide(text, max(width - used, 16)) if width else text


def wrapped(lead: str, items: Iterable[str], separator: str = ",") -> Iterator[str]:
    """Items after `lead`, continued under the first and never split."""
    width = terminal_width() or _USUAL_WIDTH
    line = ""
    for item in items:
        item = fitted(item, len(lead) + len(separator))
        if line and len(lead) + len(line) + len(item) + 2 * len(separator) + 1 > width:
            yield lead + line + separator
            lead, line = " " * len(lead), ""
        line += f"{separator} {item}" if line else item
    if line:
        yield lead + line


def table(rows: Sequence[Sequence[str]], numeric: Container[int] = (), indent: int = 0) -> Iterator[str]:
    """Rows that start with a name. Names that cannot be told apart once shortened get their own lines."""
    names = [printable(row[0]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rests = [
        _GAP.join(
            cell.rjust(widths[at]) if at in numeric else cell.ljust(widths[at])
            for at, cell in enumerate(row)
            if at
        ).rstrip()
        for row in rows
    ]
    room = longest = max(map(len, names), default=0)
    if width := terminal_width():
        room = min(longest, width - indent - len(_GAP) - max(map(len, rests), default=0))
    shown = [elide(name, room) for name in names] if room >= min(longest, _SHORTEST_NAME) else []
    if len(set(shown)) == len(set(names)):
        yield from (name.ljust(room) + _GAP + rest for name, rest in zip(shown, rests))
    else:
        for name, rest in zip(names, rests):
            yield from (name, 2 * _GAP + rest)


def folded(line: str) -> list[str]:
    """Break a line between words, to fit a terminal. A word that is too long is shortened."""
    width = terminal_width()
    if width is None or len(line) <= width:
        return [line]
    indent = line[: len(line) - len(line.lstrip())][: width // 2]
    first, *rest = wrapped(indent + 2 * _GAP, line.split(), separator="")
    return [indent + first.lstrip(), *rest]
