"""A tensor together with its history."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from converter.tensor.base import Tensor


class Step(NamedTuple):
    """One op of a config, as data. `argument` is what the config gives it, with an Entry for a tensor.

    `label` is for people, and is empty where a later step speaks for this one.
    `fixes_type` keeps a config's `dtype` away from the result.
    With `speaks_for_operands`, what was done to the operands goes unsaid.
    """

    op: str
    argument: Any
    label: str
    fixes_type: bool = False
    speaks_for_operands: bool = False

    def operands(self) -> Iterator[Entry]:
        given = self.argument.values() if isinstance(self.argument, dict) else [self.argument]
        for item in given:
            yield from (part for part in (item if type(item) is list else [item]) if isinstance(part, Entry))


class Entry(NamedTuple):
    """A tensor, the stored tensors that it comes from, and what was done to them.

    `history` starts from the first of the `sources`, unless its first step makes a tensor from nothing.
    """

    tensor: Tensor
    sources: tuple[str, ...]
    history: tuple[Step, ...] = ()

    @property
    def steps(self) -> tuple[str, ...]:
        """The history in words."""
        labels: list[str] = []
        for step in self.history:
            for operand in () if step.speaks_for_operands else step.operands():
                if operand.sources:
                    labels = list(dict.fromkeys([*labels, *operand.steps]))
            labels += filter(None, [step.label])
        return tuple(labels)

    def then(self, tensor: Tensor, step: Step) -> Entry:
        more = [source for operand in step.operands() for source in operand.sources]
        sources = tuple(dict.fromkeys([*self.sources, *more])) if more else self.sources
        return Entry(tensor, sources, (*self.history, step))

    def labelled(self, label: str, since: Entry, alone: bool = False) -> Entry:
        """This entry with one label for all the steps that made it from `since`.

        The labels of those steps' operands stay, unless the new one is to stand `alone`.
        """
        start = len(since.history)
        added = [
            step._replace(label="", speaks_for_operands=alone or step.speaks_for_operands)
            for step in self.history[start:]
        ]
        if added:
            added[-1] = added[-1]._replace(label=label)
        return self._replace(history=(*self.history[:start], *added))


def untouched(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Each stored tensor as it is. A NamedTuple's own constructor would take twice as long."""
    fields = zip(tensors.values(), zip(tensors), repeat(()))
    return dict(zip(tensors, map(tuple.__new__, repeat(Entry), fields)))
