"""Which of the model's names are the target's, up to one prefix on each side."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product, takewhile

from converter.mapping.layout import Layout

_LONGEST_PREFIX = 8


class Naming:
    def __init__(
        self,
        layout: Layout,
        names: Collection[str],
        known: Iterable[str],
        trusted: Sequence[str],
        needed: Sequence[str],
    ) -> None:
        """`names` are the model's, and `known` the target's.

        A prefix must be common to the `trusted` among the former, or to the `needed` among the latter.
        """
        self._underscores = layout.spells_dots_as_underscores
        self._known: dict[str, str | None] = {}
        for name in known:
            plain = self._plain(name)
            self._known[plain] = name if self._known.get(plain, name) == name else None
        spelled = [self._plain(name) for name in names]
        hits = {
            prefixes: sum(self._translated(name, *prefixes) is not None for name in spelled)
            for prefixes in product(self._prefixes(trusted), self._prefixes(needed))
        }
        most = max(hits.values())
        self._best = [prefixes for prefixes, count in hits.items() if count == most]

    def __call__(self, name: str) -> str | None:
        """The target's name for it, unless there is none, or prefixes that fit equally well disagree."""
        plain = self._plain(name)
        found = {self._translated(plain, *prefixes) for prefixes in self._best} - {None}
        return found.pop() if len(found) == 1 else None

    def _plain(self, name: str) -> str:
        return name.replace("_", ".") if self._underscores else name

    def _prefixes(self, names: Sequence[str]) -> list[str]:
        paths = [self._plain(name).split(".", _LONGEST_PREFIX)[:-1] for name in names]
        shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))]
        return ["".join(f"{part}." for part in shared[:count]) for count in range(len(shared) + 1)]

    def _translated(self, name: str, own: str, theirs: str) -> str | None:
        if not name.startswith(own):
            return None
        rest = name[len(own) :]
        # `up.0` and `down.0` have only a number in common, and so have `0` and Keras's `dense_0`.
        if theirs and own != theirs and (own or self._underscores) and re.fullmatch(r"[\d.]*", rest):
            return None
        return self._known.get(theirs + rest)
