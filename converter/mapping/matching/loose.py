"""Pairs the weights that are in no layer: class tokens, position tables, scales and the like."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from converter.errors import MatchError
from converter.layers.leftovers import MASKED_BELOW
from converter.mapping.matching import vocabulary
from converter.mapping.matching.config_text import as_flow, layer_line, tie_message
from converter.mapping.matching.problem import Problem
from converter.mapping.matching.refusals import UNFILLED, UNUSED, listing
from converter.mapping.matching.solver import Pair
from converter.mapping.matching.writing import LoosePair
from converter.mapping.patterns import literal_pattern
from converter.mapping.target import Slot
from converter.tensor import Shape, Tensor, ops

_MOST_CHOICES_SHOWN = 6


class _Place(NamedTuple):
    """Sorts slots. `module_start` is the first source that went into the slot's module."""

    module_start: int
    numbers: tuple[int, ...]
    stem: tuple[str, ...]


def pair_loose(
    problem: Problem, pairs: Sequence[Pair], pins: Mapping[str, str], dropped: Collection[str]
) -> list[LoosePair]:
    """Raises MatchError if a slot stays empty, a weight stays unused, or the choice is open."""
    classes: dict[Shape, tuple[list[str], list[Slot]]] = {}
    for name in problem.network.loose:
        if name not in dropped:
            classes.setdefault(_squeezed(_in_layout(problem, name)[0].shape), ([], []))[0].append(name)
    for slot in problem.loose:
        classes.setdefault(_squeezed(slot.shape), ([], []))[1].append(slot)
    found, homeless, unfilled, tied = [], [], [], []
    for names, slots in classes.values():
        placed = list(_settle(problem, pairs, names, slots, pins))
        found += [LoosePair(name, slot, _in_layout(problem, name)[1], why) for name, slot, why in placed]
        weights = [name for name in names if not _is_structural(problem, name)]
        if weights and len(names) == len(slots):
            weights = names
        if weights and len(weights) == len(slots):
            choices = ", ".join(slot.name for slot in slots[:_MOST_CHOICES_SHOWN])
            tied += [
                layer_line(name, {"name": slot.name}, f"one of {choices}")
                for name, slot in zip(weights, slots)
            ]
        else:
            homeless += weights
            unfilled += [f"{slot.key} {list(slot.shape)}" for slot in slots if not slot.optional]
    unused = [f"{name} {list(problem.network.loose[name].tensor.shape)}" for name in homeless]
    problems = [
        listing(heading, lines) for heading, lines in ((UNUSED, unused), (UNFILLED, unfilled)) if lines
    ]
    if unused and unfilled:
        problems[0] += "\n    If these were computed from the slots below, export without constant folding."
    elif unused:
        rule = as_flow({"rules": [{"drop": literal_pattern(homeless[0])}]})[1:-1]
        problems[0] += f"\n    If your model computes one itself, drop it in a config, as in `{rule}`."
    if tied:
        problems.append(tie_message(tied))
    if problems:
        raise MatchError(*problems)
    return found


def _settle(
    problem: Problem, pairs: Sequence[Pair], names: list[str], slots: list[Slot], pins: Mapping[str, str]
) -> Iterator[tuple[str, Slot, str]]:
    """Yields the certain pairings among weights and slots of one shape, and removes them from the lists."""

    def take(name: str, slot: Slot, why: str) -> tuple[str, Slot, str]:
        names.remove(name)
        slots.remove(slot)
        return name, slot, why

    by_name = {vocabulary.tokens(spelling): slot for slot in slots for spelling in (slot.key, slot.name)}
    for name in sorted(names, key=lambda name: name not in pins):
        slot = by_name.get(vocabulary.tokens(pins.get(name, name)))
        if slot is not None and slot in slots:
            yield take(name, slot, "set by the config" if name in pins else "same name")
    needed = [slot for slot in slots if not slot.optional]
    wanted = names
    if len(wanted) != len(needed):
        wanted = [name for name in names if not _is_structural(problem, name)]
    if len(wanted) != len(needed):
        needed = list(slots)
    if len(wanted) == len(needed) == 1:
        if needed[0].dtype.is_float == problem.network.loose[wanted[0]].tensor.dtype.is_float:
            yield take(wanted[0], needed[0], "the only one of its shape")
    elif len(wanted) == len(needed):
        yield from [
            take(name, slot, "its place among the layers")
            for name, slot in _in_order(problem, pairs, wanted, needed)
        ]


def _in_order(
    problem: Problem, pairs: Sequence[Pair], names: list[str], slots: list[Slot]
) -> Iterator[tuple[str, Slot]]:
    """Each slot is where its module's layers are. Within a module, numbers give the order."""
    starts: dict[tuple[str, ...], int] = {}
    for pair in pairs:
        path = pair.destination.segments
        for depth in range(len(path)):
            starts.setdefault(tuple(path[:depth]), pair.source.index)

    def place(slot: Slot) -> _Place:
        path = vocabulary.segments(slot.name)
        depth = max(depth for depth in range(len(path)) if tuple(path[:depth]) in starts or not depth)
        stem, numbers = vocabulary.numbering(".".join(path[depth:]))
        return _Place(starts.get(tuple(path[:depth]), 0), numbers, stem)

    readers = problem.network.first_reader
    if not readers.keys() >= set(names):
        return
    names, slots = sorted(names, key=lambda name: readers[name].index), sorted(slots, key=place)
    for (earlier, first), (later, second) in pairwise(zip(names, map(place, slots))):
        before, after = (problem.dataflow.ancestors(readers[name]) for name in (earlier, later))
        in_sequence = before != after and not before & ~after
        numbered_apart = first.stem == second.stem and first.numbers != second.numbers
        if not in_sequence or (first.module_start == second.module_start and not numbered_apart):
            return
    yield from zip(names, slots)


def _in_layout(problem: Problem, name: str) -> tuple[Tensor, list[int] | None]:
    """A weight that is laid over a feature map follows the map's channels. Also gives that axis order."""
    tensor = problem.network.loose[name].tensor
    reader = problem.network.first_reader.get(name)
    maps = [value.rank for value in reader.inputs if value.channel_axis == 1] if reader else []
    if not (problem.layout.channels_last and maps and maps[0] and len(_squeezed(tensor.shape)) > 1):
        return tensor, None
    axis = tensor.ndim - maps[0] + 1
    order = [*(at for at in range(tensor.ndim) if at != axis), axis]
    return (tensor, None) if axis < 0 else (ops.transpose(tensor, order), order)


def _is_structural(problem: Problem, name: str) -> bool:
    """Indices, masks, angles, zero states and unnamed single numbers belong to the code, not to training."""
    tensor = problem.network.loose[name].tensor
    if not tensor.dtype.is_float or (tensor.size == 1 and ("." not in name or name.startswith("/"))):
        return True
    reader = problem.network.first_reader.get(name)
    if reader and reader.type in ("Cos", "Sin"):
        return True
    data = ops.values(tensor)
    return bool(((data == 0) | (data == 1) | (data < MASKED_BELOW)).all())


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
