"""Chooses the sizes that a model's inputs leave open."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from math import prod
from typing import NamedTuple

from converter.errors import ConfigError
from converter.graph import MALFORMED, Value
from converter.graph.op_types import POOLS
from converter.graph.values import Dim
from converter.proof.reference import Reference
from converter.proof.roles import InputRole, is_fixed
from converter.reader import ValueInfo
from converter.tensor import Shape

# The first is even, so that "same" padding at stride 2 is lopsided, and large enough for five halvings.
_SIDES = (64, 224, 128, 256, 32, 384, 512, 640)
_LENGTHS = (8, 64, 1, 512, 576, 128, 1024, 16000)
_MOST_SUGGESTIONS = 6
_LONGEST_SUGGESTION = 1 << 17
_MOST_ELEMENTS = 1 << 22
# Attention takes the square of a sequence's length.
_MOST_STEPS = 4096
_LENGTH_NAME = re.compile(r"seq|len|time|frame|token|step|sample")


class Sizes(NamedTuple):
    """`later_length` is that of the tokens after a cache, or else of every sequence but the first.

    `items` is the size of an open first axis that is not called a batch.
    """

    length: int = _LENGTHS[0]
    side: int = _SIDES[0]
    past: int = 0
    later_length: int | None = None
    items: int = 1


def sizes_to_try(reference: Reference) -> Iterator[Sizes]:
    """The usual ones, then those that the graph hints at, by turns with others that are common."""
    field, stride = _reach(reference)
    is_wave = stride > 1 and any(_is_wave(value, reference) for value in reference.model.inputs)
    usual = field + (_LENGTHS[0] - 1) * stride if is_wave else _LENGTHS[0]
    cached = Sizes(usual, past=_LENGTHS[0] // 2, later_length=1)
    yield cached if _needs_cache(reference) else Sizes(usual)
    hinted = _hinted_lengths(reference)
    for length, side in zip_longest(hinted, _hinted_sides(reference, hinted, stride)):
        yield Sizes(length or usual, side or _SIDES[0])
    yield cached
    # The first axis may count the nodes of a graph, which other inputs pick from.
    yield Sizes(usual, items=_LENGTHS[0])
    for length, side in zip_longest(_LENGTHS, _SIDES):
        yield Sizes(length or usual, side)
    for first in hinted[:3]:
        yield from (Sizes(first, later_length=later) for later in hinted[:3] if later != first)


def is_small(reference: Reference, shapes: Mapping[str, Shape]) -> bool:
    """Whether the sizes that the file leaves open are cheap enough to try on a guess."""
    for value in reference.model.inputs:
        shape = shapes[value.name]
        chosen = [size for dim, size in zip(value.shape or (), shape) if not is_fixed(dim)]
        longest = max(chosen, default=1)
        if longest > 1 and prod(shape) > _MOST_ELEMENTS:
            return False
        if longest > _MOST_STEPS and prod(shape) > longest * _is_wave(value, reference):
            return False
    return True


def leaves_sizes_open(reference: Reference) -> bool:
    """Whether an input has a size, other than the batch's, that must be made up."""
    return not all(is_fixed(dim) for value in reference.model.inputs for dim in (value.shape or ())[1:])


def past_length(reference: Reference, shapes: Mapping[str, Shape]) -> int:
    """How many positions the key-value caches among these shapes hold."""
    for value in reference.model.inputs:
        if (
            reference.roles[value.name].kind == "cache"
            and value.name in shapes
            and "encoder" not in value.name
        ):
            return shapes[value.name][_cache_axis(value)]
    return 0


def shapes_for(reference: Reference, known: Mapping[str, Shape], sizes: Sizes) -> dict[str, Shape]:
    """A shape for each input. Those that are `known` settle the sizes that others share with them."""
    inputs, roles = reference.model.inputs, reference.roles
    symbols: dict[str, int] = {}
    stated: dict[str, int] = {}
    for value in inputs:
        for axis, (dim, size) in enumerate(zip(value.shape or (), known.get(value.name, ()))):
            if not is_fixed(dim):
                symbols |= {dim: size} if isinstance(dim, str) and dim != "?" else {}
                stated.setdefault(_meaning(value, roles[value.name], axis), size)
    usual = {"one": 1, "batch": 1, "length": sizes.length, "side": sizes.side, "past": sizes.past} | stated
    usual["past"] = past_length(reference, known) or usual["past"]
    has_caches = any(role.kind == "cache" for role in roles.values())
    shapes, first_length = dict(known), None
    # Masks follow the tokens, and a vector's only size is most likely another input's batch.
    for value in sorted(
        inputs, key=lambda value: (len(value.shape or ()) < 2, roles[value.name].kind == "mask")
    ):
        if value.name in known:
            continue
        if value.shape is None:
            label = reference.model.label
            raise ConfigError(f"{label}: input {value.name!r} declares no shape; give one with --shape")
        role, shape = roles[value.name], []
        widths = {axis % len(value.shape): width for axis, width in role.widths if value.shape}
        for axis, dim in enumerate(value.shape):
            meaning = _meaning(value, role, axis)
            size = widths.get(axis, 3 if meaning == "channels" else usual.get(meaning, 1))
            if meaning == "batch" and not axis and "batch" not in stated and "batch" not in str(dim).lower():
                size = widths.get(axis, sizes.items)
            if meaning == "length" and not is_fixed(dim) and axis not in widths:
                size = sizes.length if "encoder" in value.name else size
                first_length = first_length or dim
                is_later = "encoder" not in value.name if has_caches else dim != first_length
                size = sizes.later_length if is_later and sizes.later_length else size
                size += usual["past"] if has_caches and role.kind == "mask" and is_later else 0
            elif meaning == "past" and "encoder" in value.name and usual["past"]:
                size = sizes.length
            if isinstance(dim, str) and dim != "?" and not (role.kind == "mask" and usual["past"] and axis):
                size = symbols.setdefault(dim, size)
            shape.append(dim if isinstance(dim, int) and dim >= 0 else size)
        shapes[value.name] = tuple(shape)
    return {value.name: shapes[value.name] for value in inputs}


def declared_by_port(reference: Reference, declared: Sequence[Sequence[int | None]]) -> dict[str, Shape]:
    """The shapes that the user's model states, in ONNX's axis order, where they fit the file's."""
    usual, shapes = shapes_for(reference, {}, Sizes()) if declared else {}, {}
    for value, own in zip(reference.model.inputs, declared):
        if value.shape is None or len(own) != len(value.shape) or all(size is None for size in own[1:]):
            continue
        orders = [own, (own[0], own[-1], *own[1:-1]), (own[0], *own[2:], own[1])]
        if reference.roles[value.name].channel_axis == 1 and own[1] != usual[value.name][1]:
            orders.pop(0)
        for order in orders:
            if all(size in (None, dim) for size, dim in zip(order, value.shape) if is_fixed(dim)):
                shapes[value.name] = tuple(size or other for size, other in zip(order, usual[value.name]))
                break
    return shapes


def _needs_cache(reference: Reference) -> bool:
    """With no switch, a decoder that takes the encoder's keys has no way to work them out."""
    kinds = {name: role.kind for name, role in reference.roles.items()}
    return "switch" not in kinds.values() and any(
        kind == "cache" and "encoder" in n for n, kind in kinds.items()
    )


def _meaning(value: ValueInfo, role: InputRole, axis: int) -> str:
    dims = value.shape or ()
    name = str(dims[axis]).lower()
    if role.kind == "cache":
        return "past" if axis == _cache_axis(value) else "batch"
    if "batch" in name or role.kind == "state":
        return "batch"
    if axis == 0:
        is_sequence = role.kind in ("position", "index") and len(dims) == 1
        return "length" if is_sequence or _LENGTH_NAME.search(name) else "batch"
    if role.channel_axis and axis == role.channel_axis % len(dims):
        return "channels"
    if len(dims) == 3 and 1 in dims[1:]:
        return "length"
    return "side" if role.channel_axis or len(dims) > 3 else "length"


def _cache_axis(value: ValueInfo) -> int:
    dims = value.shape or ()
    return max(axis for axis, dim in enumerate(dims) if not is_fixed(dim))


def _is_wave(value: ValueInfo, reference: Reference) -> bool:
    is_float = bool(value.dtype and value.dtype.is_float)
    dims = value.shape or ()
    is_one_row = len(dims) == 2 or (len(dims) == 3 and 1 in dims[1:])
    return (
        is_float
        and reference.roles[value.name].kind == "data"
        and is_one_row
        and not all(map(is_fixed, dims[1:]))
    )


def _reach(reference: Reference) -> tuple[int, int]:
    """The shortest input that leaves the deepest unpadded conv a position, and the stride there."""
    reached: dict[Value, tuple[int, int]] = dict.fromkeys(reference.graph.inputs, (1, 1))
    for op in reference.graph.ops:
        if not (before := [reached[value] for value in op.operands() if value in reached]):
            continue
        field, stride = max(before)
        if op.type == "Conv" or op.type in POOLS:
            with suppress(*MALFORMED):
                kernel = (op.attributes.get("kernel_shape") or op.input(1).weight.tensor.shape)[-1]
                pads = op.attributes.get("pads") or (0, 0)
                field += max(kernel - 1 - pads[len(pads) // 2 - 1] - pads[-1], 0) * stride
                stride *= (op.attributes.get("strides") or (1,))[-1]
        if field + stride <= _LONGEST_SUGGESTION:
            reached |= dict.fromkeys(op.outputs, (field, stride))
    return max(reached.values(), default=(1, 1))


def _hinted_lengths(reference: Reference) -> list[int]:
    """An export may run only at the length that it was traced with, which then shows in its constants."""
    widths: set[int] = set()
    tables: list[Dim] = []
    hints = [dim for value in reference.model.outputs for dim in (value.shape or ())[1:-1]]
    for op in reference.graph.ops:
        with suppress(*MALFORMED):
            if op.type in ("MatMul", "Gemm", "Conv") and op.input(1).constant:
                widths.update(op.input(1).weight.tensor.shape[:2])
            elif op.type in ("Reshape", "Expand"):
                hints += op.setting("shape", 1) or ()
            elif op.type in ("Add", "Mul", "Where", "And", "Gather"):
                shapes = [value.shape or () for value in op.inputs if value.constant]
                hints += [dim for shape in shapes for dim in shape[-2:]]
                # A table of positions that is added whole says the most.
                tables += [
                    shape[-2] for shape in shapes if op.type == "Add" and len(shape) > 1 and shape[-1] != 1
                ]
    usable = (
        n for n in dict.fromkeys([*tables, *hints]) if isinstance(n, int) and 1 < n <= _LONGEST_SUGGESTION
    )
    return sorted(usable, key=lambda n: n in widths)[:_MOST_SUGGESTIONS]


def _hinted_sides(reference: Reference, lengths: Sequence[int], stride: int) -> list[int]:
    """The sides of images that have that many patches, in a row or in all, but for a special token or two."""
    if all(len(value.shape or ()) < 4 for value in reference.model.inputs):
        return [length * stride for length in lengths]  # A spectrogram has one side.
    first = next((op for op in reference.graph.ops if op.type == "Conv"), None)
    patch = (first.attributes.get("strides") or (1,))[-1] if first else 1
    roots = [
        root
        for n in lengths
        for extra in range(3)
        if (root := round(max(n - extra, 0) ** 0.5)) ** 2 == n - extra
    ]
    sides = dict.fromkeys(n * patch for n in (*roots, *lengths) if n > 1)
    return list(islice((side for side in sides if side <= _SIDES[-1] * 2), _MOST_SUGGESTIONS))
