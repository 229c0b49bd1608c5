"""What becomes of a layer's output features: the groups that they are cut into, and how each is scaled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from converter.lockstep.elementwise import short
from converter.lockstep.replay import Replay, ReplayError
from converter.lockstep.sites import Site
from converter.lockstep.tape import MOVING, REARRANGING, Kind, Node, Role, Tape, Var
from converter.tensor import Array, Shape

_FARTHEST = 64
_ARITHMETIC = (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE)


class Side(Protocol):
    tape: Tape

    def apply(self, node: Node, given: Mapping[Var, Array]) -> list[Any]: ...


class Group(NamedTuple):
    """Features that go on together as `var`. `level` counts the cuts on the way there."""

    rows: Array
    var: Var
    level: int


def _data_of(node: Node) -> list[Var]:
    return [var for var in dict.fromkeys(node.inputs) if var.role is Role.ACTIVATION and var.is_float]


def following(var: Var) -> list[Node]:
    """The nodes that only move the value's elements, or scale and shift them."""
    found, waiting = list[Node](), [var]
    while waiting and len(found) < _FARTHEST:
        for node in waiting.pop(0).readers:
            if node.kind in (*MOVING, *_ARITHMETIC) and len(_data_of(node)) == 1 and node not in found:
                found.append(node)
                waiting += node.outputs
    return found


def later_shapes(var: Var) -> Iterator[Shape]:
    """The shapes that all of its elements take on, up to the next layer."""
    waiting = [var]
    for value in islice(waiting, _FARTHEST):
        yield value.shape
        made = (output for node in value.readers if not node.is_layer for output in node.outputs)
        waiting += [output for output in made if output.size == var.size and output not in waiting]


def _cutting(var: Var) -> list[Node]:
    return [
        node
        for node in following(var)
        if node.kind in MOVING and 0 < node.output.size < _data_of(node)[0].size
    ]


def is_split(var: Var) -> bool:
    """Whether it goes on in parts alone, and these are not the two halves of a rotary embedding."""
    nodes = following(var)
    wholes = [var, *(made for node in nodes for made in node.outputs if made.size >= var.size)]
    is_used_whole = any(node not in nodes for whole in wholes for node in whole.readers)
    return bool(_cutting(var)) and not is_used_whole and not any(map(_is_rotated, _cutting(var)[:1]))


def _is_rotated(cut: Node) -> bool:
    """A rotation multiplies each half by a cosine and by a sine."""
    readers = (
        node for part in (cut.output, *(n.output for n in following(cut.output)[:2])) for node in part.readers
    )
    return sum(node.kind is Kind.MULTIPLY for node in set(readers)) == 2 and len(cut.output.shape) > 3


def rotated_spans(var: Var) -> Iterator[tuple[int, int]]:
    """Where the last axis is cut: its length, and the length that may be rotated within it."""
    for node in _cutting(var)[:1]:
        *outer, head = _data_of(node)[0].shape
        # Neighbours may be told apart by a last axis of length 2.
        head, part = (outer[-1] * 2, outer[-1]) if head == 2 and outer else (head, node.output.shape[-1])
        yield from (
            (head, span)
            for span in (head, part)
            if part < head and span > 2 and span % 2 == 0 and 2 * part in (head, 2 * span)
        )


def groups(side: Side, output: Var, labels: Array) -> list[Group]:
    """`labels` has the output's shape, and holds each element's feature, counted from 1."""
    known = {output: (labels, len(np.unique(labels[labels > 0])), 0)}
    found: dict[bytes, Group] = {}
    for node in following(output):
        (source,) = _data_of(node)
        if source not in known:
            continue
        array, count, level = known[source]
        with suppress(ReplayError):
            is_moved = node.kind in MOVING
            results = map(side.tape.numpy, side.apply(node, {source: array})) if is_moved else [array]
            for var, result in zip(node.outputs, results):
                if result.shape != var.shape:
                    continue
                if node.kind in REARRANGING or not is_moved:
                    known[var] = result, count, level
                    continue
                rows = np.unique(result[result > 0]).round().astype(np.int64) - 1
                known[var] = result, len(rows), level + (len(rows) < count)
                if 0 < len(rows) < count:
                    found.setdefault(rows.tobytes(), Group(rows, var, level + 1))
    return list(found.values())


def traced_labels(replay: Replay, site: Site) -> Array:
    """A product of ones with a kernel that holds each row's number."""
    kernel = np.zeros((site.rows, site.columns), np.float32)
    kernel[:, site.columns // 2] = np.arange(1, site.rows + 1)
    given = {
        site.weight: kernel.reshape(site.kernel_shape).transpose(np.argsort(site.kernel_order)),
        site.data[0]: np.ones(site.data[0].shape, np.float32),
    }
    return replay.tape.numpy(replay.apply(site.node, given)[0]).round()


def scalars_after(side: Side, var: Var) -> list[float]:
    """The fixed numbers that multiply the value next, and those after the product that it enters."""
    nodes = following(var)
    ends = (var, *(output for node in nodes for output in node.outputs))
    products = {
        node: None for end in ends for node in end.readers if node.kind is Kind.PRODUCT and not node.is_layer
    }
    found = []
    for node in (*nodes, *(later for product in products for later in following(product.output))):
        (data,) = _data_of(node)
        others = [other for other in node.inputs if other is not data]
        is_by_number = all(other.role is Role.CONSTANT or other.size == 1 for other in others)
        if node.kind in (Kind.MULTIPLY, Kind.DIVIDE) and is_by_number and node.inputs.count(data) == 1:
            with suppress(ReplayError):
                result = side.tape.numpy(side.apply(node, {data: np.ones(data.shape, np.float32)})[0])
                if result.size and result.min() == result.max() not in (0, 1) and np.isfinite(result.min()):
                    found.append(short(float(result.min())))
    return found
