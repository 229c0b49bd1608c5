"""Puts what the search found into the form of a report and a config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from converter.layers.entries import has_arithmetic
from converter.lockstep.filling import floats
from converter.mapping.plan import CalibrationAdvised
from converter.mapping.target import Slot
from converter.proof.survey import Survey
from converter.tensor import Entry, Step, Tensor, steps
from converter.text import collapsed, counted


def tidied(entry: Entry, slot: Slot, stored: Mapping[str, Tensor]) -> Entry:
    """In the slot's type, and without the steps that only the search needed."""
    if not entry.sources and entry.tensor.size:
        array = floats(entry) if entry.tensor.dtype.is_float else entry.tensor.numpy()
        if (array == array.flat[0]).all() and slot.dtype.name != "bool":
            return steps.fill(array.flat[0].item(), slot.shape, slot.dtype)
        return steps.cast(steps.values(entry.tensor), slot.dtype)
    history: list[Step] = []
    start = list(stored[entry.sources[0]].shape) if entry.sources else None
    for step in entry.history:
        if step.op == "reshape" and history and history[-1].op == "reshape":
            history.pop()
        if history or step.op != "reshape" or step.argument != start:
            history.append(step)
    return steps.cast(entry._replace(history=tuple(history)), slot.dtype)


def notes_on(
    survey: Survey, entries: Mapping[str, Entry], kept: Mapping[str, str], untried: Sequence[str]
) -> Iterator[str]:
    restored = {key for key, entry in entries.items() if not entry.sources and key not in kept}
    norms = [
        path
        for path, module in survey.modules.items()
        if module.kind == "batch_norm" and any(p.slot.key in restored for p in survey.directly_under(path))
    ]
    if norms:
        yield CalibrationAdvised(
            f"Restored {counted(len(norms), 'folded batch norm')}, for inference only. "
            "To train, port with --calibrate and a file of real inputs"
        )
    in_norms = {parameter.slot.key for path in norms for parameter in survey.directly_under(path)}
    neutral = [key for key in entries if key in restored and key not in in_norms]
    derived = [k for k, e in entries.items() if e.sources and has_arithmetic(e)]
    for title, names in (
        ("Not in the file, and so given values that have no effect, such as a zero bias", neutral),
        ("Worked out from what the file holds in their place", derived),
        ("Not proved, since your inputs do not reach these weights of the file", untried),
    ):
        if names:
            yield f"{title}, {counted(len(names), 'tensor')}:"
            yield from (f"  {row}" for row in collapsed(names))
