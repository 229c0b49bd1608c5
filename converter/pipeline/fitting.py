"""Fits a plan to a format: widens the types and escapes the names that it cannot hold."""

from __future__ import annotations

from converter.errors import ConversionError, OutputError
from converter.mapping.plan import Plan
from converter.tensor import DTYPES, ops
from converter.text import Namer
from converter.writers import Writer


def fit(plan: Plan, writer: Writer, path: str) -> None:
    if plan.layout and ".h5" in writer.suffixes:
        _describe_groups(plan, plan.layout, path)
    _widen(plan, writer)
    escaped = writer.escape(plan.entries.keys())
    if not escaped:
        return
    taken = {name for name in plan.entries if name not in escaped}
    namer = Namer(taken)
    entries = {}
    for name, entry in plan.entries.items():
        if name in escaped:
            safe = namer.distinct(escaped[name])
            taken.add(safe)
            plan.original_names[safe] = name
            name, entry = safe, entry.then(entry.tensor, "escape the name")
        entries[name] = entry
    plan.entries = entries
    plan.original_dtypes = {
        safe: dtype
        for safe in entries
        if (dtype := plan.original_dtypes.get(plan.original_names.get(safe, safe)))
    }


def _describe_groups(plan: Plan, layout: str, path: str) -> None:
    from converter.frameworks import LAYOUTS

    plan.group_attributes = LAYOUTS[layout].group_attributes(plan.entries)
    if plan.group_attributes and path.lower().endswith(".weights.h5"):
        raise OutputError(
            f"{path}: a .weights.h5 file goes by the structure of your Keras model, so it needs "
            "--like TEMPLATE; or name the file .h5, and load it with by_name=True"
        )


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
            plan.entries[name] = entry.then(ops.cast(entry.tensor, wider), f"widen to {wider}")
            plan.original_dtypes[name] = dtype.name
        else:
            remedy = "write npz or HDF5, or leave it out with a `drop` rule"
            problems.append(f"tensor {name!r}: a {writer.suffixes[0]} file cannot hold {dtype}; {remedy}")
    if problems:
        raise ConversionError(*problems)
