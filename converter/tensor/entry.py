"""A tensor together with its history."""

from __future__ import annotations

from typing import NamedTuple

from converter.tensor.base import Tensor


class Entry(NamedTuple):
    """A tensor, the stored tensors that it comes from, and what was done to them."""

    tensor: Tensor
    sources: tuple[str, ...]
    steps: tuple[str, ...] = ()

    def then(self, tensor: Tensor, step: str) -> Entry:
        return Entry(tensor, self.sources, (*self.steps, step))

    def merged(self, tensor: Tensor, step: str, *others: Entry) -> Entry:
        """The history of a tensor that was made from this one and `others`."""
        parts = (self, *others)
        sources = dict.fromkeys(source for part in parts for source in part.sources)
        return Entry(tensor, tuple(sources), (*dict.fromkeys(s for part in parts for s in part.steps), step))
