"""Small pieces of wording shared by messages and printed output."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence
from itertools import count, groupby, islice

# Similarity search is slow, and a hint is not worth a long wait.
_MOST_CANDIDATES = 2000
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_MOST_NUMBERS = 6


def printable(text: str) -> str:
    """Spell out control codes, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def elide(text: str, width: int) -> str:
    """Shorten from the middle, as long names tend to differ at their ends."""
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[len(text) - (width - 3 - head) :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def listed(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def collapsed(names: Iterable[str]) -> list[str]:
    """Names that differ only in numbers share a row, `layers.{0..11}.bias`, which stands for just those."""
    rows = [tuple(_NUMBER.split(name, _MOST_NUMBERS)) for name in dict.fromkeys(names)]
    for at in range(1, max(map(len, rows), default=0), 2):
        groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
        for row in rows:
            groups.setdefault((row[:at], row[at + 1 :]), []).extend(row[at : at + 1])
        rows = [
            (*before, _ranges(numbers), *after) if numbers else before
            for (before, after), numbers in groups.items()
        ]
    return ["".join(row) for row in rows]


def _ranges(numbers: Sequence[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    parts = []
    for _, pairs in groupby(enumerate(sorted(map(int, numbers))), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += run if len(run) < 3 else [f"{run[0]}..{run[-1]}"]
    return "{" + ",".join(parts) + "}"


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """A closing clause that names near matches, or nothing."""
    from difflib import get_close_matches

    near = get_close_matches(wanted[:200], [name[:200] for name in islice(known, _MOST_CANDIDATES)], n=3)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


class Namer:
    """Makes names distinct by adding `~2`, `~3` and so on."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken
        self._counters: dict[str, count[int]] = {}

    def distinct(self, name: str) -> str:
        result = name
        while result in self._taken:
            result = f"{name}~{next(self._counters.setdefault(name, count(2)))}"
        return result
