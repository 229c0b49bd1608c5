"""Replaces the element types that a framework's loader would reject or misread."""

from __future__ import annotations

from converter.frameworks import LAYOUTS
from converter.mapping.plan import Plan
from converter.tensor import DTYPES, ops
from converter.text import counted


def fit_types(plan: Plan, layout_name: str) -> None:
    layout = LAYOUTS[layout_name]
    changed: dict[str, int] = {}
    for name, entry in plan.entries.items():
        dtype = entry.tensor.dtype
        if dtype.is_float and not layout.loads(dtype):
            plan.entries[name] = entry.then(ops.cast(entry.tensor, DTYPES["float32"]), "store as float32")
            if dtype.widened:
                plan.original_dtypes[name] = dtype.name
            changed[dtype.name] = changed.get(dtype.name, 0) + 1
    for name, count in changed.items():
        plan.notes.append(f"{layout.title} cannot load {name}: wrote {counted(count, 'tensor')} as float32")
