"""Replaces the element types that a framework's loader would reject or misread."""

from __future__ import annotations

from converter.mapping.layout import Layout
from converter.mapping.plan import Plan
from converter.tensor import DTYPES, steps
from converter.text import counted


def with_loadable_types(plan: Plan, layout: Layout) -> Plan:
    plan = plan.copy()
    changed: dict[str, int] = {}
    for name, entry in plan.entries.items():
        dtype = entry.tensor.dtype
        if dtype.is_float and not layout.loads(dtype):
            plan.entries[name] = steps.cast(entry, DTYPES["float32"]).labelled("store as float32", entry)
            if dtype.widened:
                plan.original_dtypes[name] = dtype.name
            changed[dtype.name] = changed.get(dtype.name, 0) + 1
    for name, count in changed.items():
        plan.notes.append(f"{layout.title} cannot load {name}: wrote {counted(count, 'tensor')} as float32")
    return plan
