"""The words for parameters that stay without a value, and the flags that would allow it."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Sequence

from converter.text import collapsed


def partial_problems(keys: Sequence[str], every_key: Collection[str]) -> Iterator[str]:
    if keys:
        yield listing(
            "the file holds only a part of these parameters, as after an export with fixed sizes", keys
        )
        flags = allowing_flags(keys, every_key)
        yield f"export again with open sizes; or, to keep the rest as it is, pass {flags}"


def listing(heading: str, names: Sequence[str]) -> str:
    return "\n".join([f"{heading}:", *(f"  {row}" for row in collapsed(names))])


def allowing_flags(keys: Sequence[str], slots: Collection[str]) -> str:
    """The widest modules that hold nothing else."""
    chosen = set(keys)
    shared = {
        key[:at] for key in slots if key not in chosen for at, letter in enumerate(key) if letter == "."
    }
    patterns = []
    for key in keys:
        paths = [key[:at] for at, letter in enumerate(key) if letter == "."]
        patterns.append(next((f"{path}.*" for path in paths if path not in shared), key))
    return " ".join(f"--allow-missing {shlex.quote(pattern)}" for pattern in dict.fromkeys(patterns))
