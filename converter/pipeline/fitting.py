"""Fits a plan to a format: widens the types and escapes the names that it cannot hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from converter.errors import ConversionError
from converter.mapping.plan import Plan
from converter.tensor import DTYPES, steps
from converter.text import Namer
from converter.writers import Writer

if TYPE_CHECKING:
    from converter.mapping.layout import Layout


def fitted(plan: Plan, writer: Writer, path: str, layout: Layout | None, has_target: bool = False) -> Plan:
    """`layout` is the one that the plan names. With `has_target`, the user's model gave the keys."""
    plan = _in_conventions_of(layout, plan, writer, path, has_target) if layout else plan.copy()
    _widen(plan, writer)
    escaped = writer.escape(plan.entries.keys())
    if not escaped:
        return plan
    taken = {name for name in plan.entries if name not in escaped}
    namer = Namer(taken)
    entries = {}
    for name, entry in plan.entries.items():
        if name in escaped:
            safe = namer.distinct(escaped[name])
            taken.add(safe)
            plan.original_names[safe] = name
            name, entry = safe, steps.noted(entry, "escape the name")
        entries[name] = entry
    plan.entries = entries
    plan.original_dtypes = {
        safe: dtype
        for safe in entries
        if (dtype := plan.original_dtypes.get(plan.original_names.get(safe, safe)))
    }
    return plan


def _in_conventions_of(layout: Layout, plan: Plan, writer: Writer, path: str, has_target: bool) -> Plan:
    from converter.mapping.porting.types import with_loadable_types

    # A match has the model's own types, which its loader may not read from a file.
    plan = with_loadable_types(plan, layout)
    plan.metadata_format = layout.metadata_format
    if ".h5" in writer.suffixes:
        layers = [] if has_target else plan.layers
        plan.group_attributes = layout.group_attributes(plan.entries, path, layers)
        if layers and plan.group_attributes and layout.loading_note:
            plan.notes.append(layout.loading_note)
    return plan


def _widen(plan: Plan, writer: Writer) -> None:
    used = {entry.tensor.dtype.name for entry in plan.entries.values()}
    foreign = {name for name in used if not writer.holds(DTYPES[name])}
    if not foreign:
        return
    problems = []
    for name, entry in plan.entries.items():
        dtype = entry.tensor.dtype
        if dtype.name not in foreign:
            continue
        if dtype.widened and writer.holds(wider := DTYPES[dtype.widened]):
            plan.entries[name] = steps.cast(entry, wider).labelled(f"widen to {wider}", entry)
            plan.original_dtypes[name] = dtype.name
        else:
            remedy = "write npz or HDF5, or leave it out with a `drop` rule"
            problems.append(f"tensor {name!r}: a {writer.suffixes[0]} file cannot hold {dtype}; {remedy}")
    if problems:
        raise ConversionError(*problems)
