"""Tells queries, keys and values apart by the operand of the attention that each one feeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

from converter.graph import MALFORMED, Op, Value
from converter.graph.constants import slices
from converter.graph.dims import permutation
from converter.graph.op_types import BROADCASTING
from converter.graph.values import SHAPE_READERS, TRANSPARENT
from converter.layers import Network
from converter.layers.kinds import Found
from converter.layers.layer import CONVS
from converter.mapping.matching.vocabulary import ATTENTION_ROLES
from converter.tensor import Array

_FUSED_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_AROUND_SCORES = TRANSPARENT | BROADCASTING | _RESHAPES | {"Tanh"}
_MOST_STEPS = 400
_MOST_STEPS_AROUND_SCORES = 50
_MOST_TRACED_ELEMENTS = 1 << 26


class Feed(NamedTuple):
    """A layer's part in an attention. `rows` is None unless the outputs that play it are one known run."""

    use: Found
    role: str
    attention: Op
    rows: range | None


def find_feeds(network: Network) -> list[Feed]:
    makers = {use.output: use for use in network.uses}
    readers = {use.input.origin(_RESHAPES | TRANSPARENT | {"Transpose"}): use for use in network.uses}
    feeds = []
    for attention, operands, result in _attentions(network.graph.ops):
        if after := readers.get(result):
            feeds.append(Feed(after, "attention output", attention, None))
        if (packed := makers.get(result)) is not None and len(operands) < 3:
            sizes = attention.attributes.get("qkv_hidden_sizes") or [_outputs(packed) // 3] * 3
            feeds += [
                Feed(packed, role, attention, _run(sizes, at)) for at, role in enumerate(ATTENTION_ROLES)
            ]
        if len(operands) != len(ATTENTION_ROLES):
            continue
        trails = [_trail(operand, makers) for operand in operands]
        for role, (passed, steps) in zip(ATTENTION_ROLES, trails):
            feeds += [Feed(use, role, attention, None) for use in passed[:-1]]
            if passed and passed[-1].layer.kind in (*CONVS, "linear"):
                shared = sum(other[-1:] == passed[-1:] for other, _ in trails) > 1
                rows = _selected_rows(passed[-1], steps) if shared else range(_outputs(passed[-1]))
                feeds.append(Feed(passed[-1], role, attention, rows))
    return feeds


def _outputs(use: Found) -> int:
    return use.layer.tensors["weight"].tensor.shape[0]


def _attentions(ops: Sequence[Op]) -> Iterator[tuple[Op, Sequence[Value], Value]]:
    """Each attention with its query, key and value, and its result."""
    for op in ops:
        if op.type in _FUSED_OPS:
            yield op, [value for value in op.inputs[:3] if value and not value.constant], op.output
        elif op.type == "MatMul" and (softmax := _behind(op.input(0), "Softmax")):
            last_axis = softmax.attributes.get("axis", -1) in (-1, (softmax.output.rank or 4) - 1)
            scores = _behind(softmax.input(0), "MatMul", "FusedMatMul")
            if scores and last_axis and not any(value.constant for value in (*scores.inputs, op.input(1))):
                yield op, [scores.input(0), scores.input(1), op.input(1)], op.output


def _behind(value: Value, *types: str) -> Op | None:
    """The nearest such operation before a value, past scaling, masking and reshaping."""
    queue = [value]
    for value in queue:
        op = value.producer
        if op and op.type in types:
            return op
        if op and op.type in _AROUND_SCORES and len(queue) < _MOST_STEPS_AROUND_SCORES:
            queue += op.inputs if op.type in BROADCASTING else op.inputs[:1]
    return None


def _trail(value: Value, makers: Mapping[Value, Found]) -> tuple[list[Found], list[tuple[Op, Value]]]:
    """Back from an operand to the nearest projection: the layers passed, it last, and the steps from it."""
    queue: list[tuple[Value, list[Found], list[tuple[Op, Value]]]] = [(value, [], [])]
    seen = set()
    for value, passed, steps in queue:
        use, op = makers.get(value), value.producer
        if use and use.layer.kind in (*CONVS, "linear"):
            return [*passed, use], steps
        if use and use.layer.kind != "embedding":
            queue.append((use.input, [*passed, use], []))
        elif op and op.type not in SHAPE_READERS and len(queue) < _MOST_STEPS and value not in seen:
            seen.add(value)
            inputs = op.inputs if op.type in BROADCASTING or op.type == "Concat" else op.inputs[:1]
            queue += [(earlier, passed, [(op, value), *steps]) for earlier in inputs]
    return [], []


def _selected_rows(use: Found, steps: Sequence[tuple[Op, Value]]) -> range | None:
    """Push the numbers of a fused layer's outputs through the steps, and see which ones come out."""
    import numpy as np

    with suppress(*MALFORMED):
        count = _outputs(use)
        if use.output.shape is None and steps and steps[0][0].type == "Split":
            return _split_rows(count, *steps[0])
        shape = _concrete(use.output)
        axis = 1 if use.layer.kind in CONVS else len(shape) - 1
        numbers: Array = np.arange(count, dtype=np.int32).reshape(
            [-1 if at == axis else 1 for at in range(len(shape))]
        )
        numbers = np.broadcast_to(numbers, shape)
        for op, result in steps:
            before = numbers.size
            numbers = _step(op, result, numbers)
            if numbers.size < before:
                first, last = int(numbers.min()), int(numbers.max())
                return range(first, last + 1) if numbers.size * count == before * (last + 1 - first) else None
    return None


def _split_rows(count: int, split: Op, result: Value) -> range | None:
    """Where shapes are unknown, a split whose sizes add up to the layer's outputs is a split of those."""
    sizes = split.input(1).numbers() if split.input(1) else split.attributes["split"]
    return _run(sizes, split.outputs.index(result)) if sum(sizes) == count else None


def _run(sizes: Sequence[int], at: int) -> range:
    """The rows of one of several parts that lie end to end."""
    return range(sum(sizes[:at]), sum(sizes[: at + 1]))


def _step(op: Op, result: Value, numbers: Array) -> Array:
    axis = op.attributes.get("axis", 0)
    if op.type in _RESHAPES:
        return numbers.reshape(_concrete(result))
    if op.type == "Transpose":
        return numbers.transpose(permutation(op))
    if op.type == "Gather":
        return numbers.take(op.input(1).numbers(), axis).reshape(_concrete(result))
    if op.type == "Split":
        start = sum(_concrete(earlier)[axis] for earlier in op.outputs[: op.outputs.index(result)])
        return numbers.take(range(start, start + _concrete(result)[axis]), axis)
    if op.type == "Slice":
        for axis, part in slices(op):
            numbers = numbers.swapaxes(0, axis)[part].swapaxes(0, axis)
        return numbers
    if op.type in TRANSPARENT | BROADCASTING:
        return numbers
    raise ValueError("the outputs are mixed before they are divided")


def _concrete(value: Value) -> list[int]:
    """Batch and sequence lengths that the graph leaves open do not affect which outputs go where."""
    shape = [dim if isinstance(dim, int) else 1 for dim in value.shape or ()]
    if not shape or prod(shape) > _MOST_TRACED_ELEMENTS:
        raise ValueError("the shape is unknown, or too large to trace")
    return shape
