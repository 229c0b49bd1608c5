"""What a config's ops may read, and how much they may make."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from converter.mapping.patterns import REGEX_PREFIX, Pattern
from converter.tensor import Entry, Tensor, steps
from converter.text import suggestion

# A whole config may make this many elements, and this many more for each one that the model stores.
MADE_ELEMENTS = 1 << 28
MADE_PER_STORED_ELEMENT = 16
# Each is a slow search, so a config with many faults gets hints for the first few.
MOST_SUGGESTIONS = 20


class Scope:
    """`captures` are those of the rule that is being applied, and None outside a rule."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.captures: Mapping[str, str] | None = None
        self._tensors = tensors
        self._made = self._misses = 0

    def stored(self, name: str) -> Entry:
        if self.captures is not None and not name.startswith(REGEX_PREFIX):
            pattern = Pattern(name)
            if unknown := set(pattern.captures) - self.captures.keys():
                raise ValueError(f"{name!r} uses {{{min(unknown)}}}, which the rule does not capture")
            name = pattern.fill(self.captures)
        if name not in self._tensors:
            self._misses += 1
            hint = suggestion(name, self._tensors) if self._misses <= MOST_SUGGESTIONS else ""
            raise ValueError(f"the model has no tensor {name!r}{hint}")
        return steps.stored(self._tensors[name])._replace(sources=(name,))

    def spend(self, elements: int) -> None:
        if elements <= 0:
            return
        if self._made + elements > self._limit:
            raise ValueError(f"the config is past its limit of {self._limit:,} new elements for this model")
        self._made += elements

    @cached_property
    def _limit(self) -> int:
        return MADE_ELEMENTS + MADE_PER_STORED_ELEMENT * sum(tensor.size for tensor in self._tensors.values())
