"""The account of a match: what is filled, what may stay as it is, and what stands in the way."""

from __future__ import annotations

from collections.abc import Container, Sequence

from converter.layers.entries import recipe
from converter.mapping.patterns import is_allowed
from converter.mapping.target import Slot, Target
from converter.tensor import DType, Entry, steps
from converter.text import collapsed


class Account:
    """`faults` are the config's, and `problems` are what is uncertain."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.evidence: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.faults: list[str] = []
        self.problems: list[str] = []

    def fill(self, slot: Slot, entry: Entry, evidence: str) -> None:
        earlier = self.entries.setdefault(slot.key, entry)
        if earlier is not entry and recipe(earlier) != recipe(entry):
            self.problems.append(f"two different tensors of the model claim {slot.key!r}")
        self.evidence.setdefault(slot.key, evidence)


def may_stay(slot: Slot, allowed: Sequence[str]) -> bool:
    return slot.optional or (
        bool(allowed) and (is_allowed(slot.key, allowed) or is_allowed(slot.name, allowed))
    )


def unfilled(target: Target, filled: Container[str], allowed: Sequence[str]) -> list[str]:
    """A problem for each row of slots that need a value and have none."""
    empty = (slot for slot in target.slots if slot.key not in filled and not may_stay(slot, allowed))
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for slot in empty:
        by_shape.setdefault(slot.shape, []).append(slot.key)
    return [
        f"nothing fills {row!r} {list(shape)} for certain"
        for shape, keys in by_shape.items()
        for row in collapsed(keys)
    ]


def own_values(target: Target, filled: Container[str]) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries of the slots that stay as they are, where the target can be read, and the reasons."""
    slots = [slot for slot in target.slots if slot.key not in filled]
    entries = {slot.key: steps.values(target.read(slot.key)) for slot in slots} if target.read else {}
    reasons = ("allowed to be missing", "a buffer that the file lacks")
    return entries, {slot.key: reasons[slot.optional] for slot in slots}


def typed(entry: Entry, slot: Slot, wanted: DType | None) -> Entry:
    """In the slot's type, unless the config wants another for floats."""
    return steps.cast(entry, wanted if wanted and slot.dtype.is_float else slot.dtype)
