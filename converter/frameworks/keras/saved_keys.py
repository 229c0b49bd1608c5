"""The names under which Keras looks for a generated model's weights, worked out without Keras."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from converter.generation.spelling import Owned
from converter.tensor import Entry

RECURRENT = {"lstm": "LSTM", "gru": "GRU", "rnn": "SimpleRNN"}


def saved_keys(members: Sequence[Owned], prefix: str = "") -> dict[str, Entry]:
    """Keras goes through the attributes by the alphabet, and saves each part where it first meets it.

    A model's `layers` is such an attribute, so it holds the parts whose own come later.
    """
    arrays = sorted((each for each in members if not each.class_name), key=lambda each: not each.is_trainable)
    entries = {f"{prefix}vars/{at}": each.weights[""] for at, each in enumerate(arrays)}
    everything = Counter[str]()
    for member in (each for each in members if each.class_name):
        parts = member.members if member.class_name == "list" else [member]
        for part, listed, own in zip(parts, _numbered(parts, everything), _numbered(parts, Counter())):
            path = f"{member.attribute}/{own}" if member.class_name == "list" else member.attribute
            path = f"layers/{listed}/" if not prefix and member.attribute > "layers" else f"{prefix}{path}/"
            cell = "cell/" * (part.class_name in RECURRENT.values())
            entries |= {f"{path}{cell}vars/{at}": entry for at, entry in enumerate(part.weights.values())}
            entries |= saved_keys(part.members, path)
    return entries


def _numbered(parts: Sequence[Owned], seen: Counter[str]) -> Iterator[str]:
    """In a list, a part goes by its class, in snake case."""
    for part in parts:
        name = re.sub(
            "([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", part.class_name)
        ).lower()
        seen[name] += 1
        yield f"{name}_{seen[name] - 1}" if seen[name] > 1 else name
