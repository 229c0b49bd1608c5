"""A port that has been found: where each of the target's tensors comes from, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from converter.mapping.config import Config, load_config
from converter.mapping.config.writing import as_yaml
from converter.mapping.plan import Plan, calibration_advice
from converter.tensor import Entry, Tensor, ops, steps
from converter.text import collapsed, counted, printable

if TYPE_CHECKING:
    from converter.layers import Layer

_HEADING = "Written by `weightport match`. Each comment is the evidence for its tensor."


class Match(NamedTuple):
    """Printed, it is a load report.

    Attributes:
        entries: by the target's key, in the target's order and of its types.
        evidence: by key, why the tensor belongs there.
        kept: by key, why a slot kept the model's own value.
        left_out: by stored tensor, why it has no place.
        proved: whether the filled model was compared with onnxruntime.
        in_stretches: whether that comparison restarted inside the graph, and so was not end to end.
        unread: the kept keys that inference never reads. A config gives them zeros, not their values.
        weight_count: how many weights the file has, so that the config refuses a deeper model.
        layers: the layers under the target's names, where they were paired as layers.
    """

    layout: str
    entries: Mapping[str, Entry]
    evidence: Mapping[str, str]
    kept: Mapping[str, str] = MappingProxyType({})
    left_out: Mapping[str, str] = MappingProxyType({})
    notes: Sequence[str] = ()
    proved: bool = False
    unread: frozenset[str] = frozenset()
    weight_count: int | None = None
    layers: Sequence[Layer] = ()
    in_stretches: bool = False

    def plan(self) -> Plan:
        """What `convert` writes."""
        plan = Plan(dict(self.entries), self.layout)
        plan.left_out, plan.layers = dict(self.left_out), list(self.layers)
        plan.notes = [*self.notes, *self._kept_lines("Not from the file")]
        return plan

    @property
    def data(self) -> dict[str, Any]:
        """The config as plain data."""
        tensors = {}
        for key, entry in self._written():
            described = steps.as_data(entry)
            tensors[key] = described | {"expect": list(entry.tensor.shape)} if entry.sources else described
        expect = {} if self.weight_count is None else {"expect": {"weights": self.weight_count}}
        return {"layout": self.layout, **expect, "tensors": tensors}

    @property
    def config(self) -> Config:
        return load_config(self.data)

    def changed_tensors(self) -> dict[str, Tensor]:
        """Those that do not simply keep the model's own values."""
        return {
            key: each.tensor for key, each in self.entries.items() if key not in self.kept or each.sources
        }

    def to_yaml(self) -> str:
        return as_yaml(self.data, {**self.evidence, **self.kept}, _HEADING)

    def __str__(self) -> str:
        filled = {key: entry for key, entry in self.entries.items() if key not in self.kept}
        read = {source for entry in filled.values() for source in entry.sources}
        left_out = {name: reason for name, reason in self.left_out.items() if name not in read}
        verdict = "proved against onnxruntime" if self.proved else "not proved by a run"
        verdict += " in stretches, and not end to end" if self.in_stretches else ""
        lines = [
            f"Filled {counted(len(filled), 'tensor')} from {counted(len(read), 'stored tensor')}; {verdict}",
            *self._kept_lines("Kept"),
            *_sections("Left out", left_out),
            *self.notes,
            *calibration_advice(self.notes),
        ]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"Match({counted(len(self.entries), 'tensor')}, layout={self.layout!r}, proved={self.proved})"

    def _kept_lines(self, title: str) -> Iterator[str]:
        """A model has a counter in every batch norm, and their names would bury the rest."""
        tensors = {key: self.entries[key].tensor for key in self.kept if key in self.entries}
        counters = dict.fromkeys(key for key, t in tensors.items() if t.shape == () and t.dtype.is_integer)
        if counters:
            which = "such as " if len(counters) > 1 else ""
            yield f"{title}: {counted(len(counters), 'integer counter')} ({which}{next(iter(counters))})"
        yield from _sections(title, {key: why for key, why in self.kept.items() if key not in counters})

    def _written(self) -> Iterator[tuple[str, Entry]]:
        for key, entry in self.entries.items():
            is_spelled_out = key in self.unread and entry.history and entry.history[0].op == "values"
            yield key, _stand_in(entry) if is_spelled_out else entry


def _stand_in(entry: Entry) -> Entry:
    """Zeros, unless the tensor is one value throughout, as an untrained norm's are."""
    tensor = entry.tensor
    data = ops.values(tensor).ravel()
    return steps.fill(data[0] if data.size and (data == data[0]).all() else 0, tensor.shape, tensor.dtype)


def _sections(title: str, reasons: Mapping[str, str]) -> Iterable[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield f"{title}, {counted(len(names), 'tensor')} ({reason}):"
        yield from (f"  {row}" for row in collapsed(names))
