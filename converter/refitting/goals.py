"""What the new file must give."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from converter.errors import ConversionError
from converter.refitting.comparing import are_same
from converter.tensor import Array, Entry, Tensor, ops


class Goal(NamedTuple):
    """With the new stored tensors, the steps of `entry` must give `wanted`. Messages call it `key`."""

    key: str
    entry: Entry
    wanted: Tensor


class Fold(NamedTuple):
    """Once the goals are met, what `entry` gives must be multiplied by `scale`, and `shift` added."""

    key: str
    entry: Entry
    scale: Array | float = 1.0
    shift: Array | float = 0.0


class Unfit(ConversionError):
    """Tuned values have no place. `sources` are the stored tensors that parting might free for them."""

    def __init__(self, *problems: str, sources: Iterable[str] = ()) -> None:
        super().__init__(*problems)
        self.sources = set(sources)


def is_met(goal: Goal) -> bool:
    """Whether the old file gives just these values, as far as their type can tell."""
    with suppress(ConversionError, ValueError):
        return are_same(ops.cast(goal.entry.tensor, goal.wanted.dtype), goal.wanted)
    return False
