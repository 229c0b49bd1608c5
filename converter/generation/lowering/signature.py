"""Gives the program its inputs and results, and frees the batch size where the graph allows it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product

from converter.errors import ConversionError
from converter.generation.batching import batch_in, is_batch, new_batch
from converter.generation.building import new_program, parameter
from converter.generation.lowering.call import computed_type
from converter.generation.lowering.constants import Constants
from converter.generation.lowering.walking import CONTROL, RULES, Walk, as_result
from converter.generation.primitives.arithmetic import cast
from converter.generation.program import Body, MixedBatchError, PinnedBatchError, Type, UnsupportedError, Var
from converter.generation.sizes import Atom, Size, Sym
from converter.graph import MALFORMED, FloatGraph, Op
from converter.graph.values import Dim
from converter.layers import NamedBy, Network
from converter.reader import Model, ValueInfo
from converter.text import counted

_KNOWN = {*RULES, *CONTROL}
_MOST_PLACEMENTS = 12
_NO_NAME = re.compile(r"\?|none|-?\d*|dynamic|unknown|any", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"(?!unk_|dim|s\d|[hw]$)[a-z][a-z_]{1,24}")
_SIDES = ("depth", "height", "width")


def lower(model: Model, network: Network, frees_batch: bool = True) -> Body:
    """Raises ConversionError, with every operation that cannot be written."""
    graph, constants = network.graph, Constants(model, network)
    names = {
        op: use.layer.name for use in network.uses if use.layer.named_by is not NamedBy.NODE for op in use.ops
    }
    unknown_ops = {op: "" for op in graph.ops if op.domain or op.type not in _KNOWN}

    def attempt(inputs: Sequence[ValueInfo], batch_axes: Mapping[int, int]) -> Body:
        walk = Walk(constants, names, len(graph.ops))
        walk.problems |= unknown_ops
        return _program(walk, graph, inputs, batch_axes)

    def best(inputs: Sequence[ValueInfo]) -> Body:
        for axes in _batch_placements(inputs, graph) if frees_batch and not unknown_ops else ():
            with suppress(MixedBatchError, ConversionError):
                program = attempt(inputs, axes)
                if all(is_batch(size) for var in program.results for size in var.shape if batch_in(size)):
                    return program
        return attempt(inputs, {})

    declared = [value.declared for value in graph.inputs if value.declared]
    try:
        return best(declared)
    except PinnedBatchError:
        return best(
            [value._replace(shape=value.shape and _with_batch_of_one(value.shape)) for value in declared]
        )


def _with_batch_of_one(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(1 if _is_open_batch(shape, axis) else size for axis, size in enumerate(shape))


def _is_open_batch(shape: Sequence[Dim], axis: int) -> bool:
    size = shape[axis]
    return not (isinstance(size, int) and size >= 0) and _size_name(str(size), axis, len(shape)) == "batch"


def _batch_placements(inputs: Sequence[ValueInfo], graph: FloatGraph) -> Iterator[dict[int, int]]:
    """By an input's position, the axis that may be a batch fixed at 1; the likeliest choice first."""
    arrays = {at: value.shape for at, value in enumerate(inputs) if value.shape and value.shape[1:]}
    choices = [[axis for axis, size in enumerate(shape) if size == 1] or [-1] for shape in arrays.values()]
    if choices:
        first = next(iter(arrays.values()))
        # Recurrent operators take their steps first.
        has_steps = len(first) == 3 and any(op.type in ("LSTM", "GRU", "RNN") for op in graph.ops)
        choices[0] = [axis for axis in choices[0] if 0 <= axis <= has_steps and not _is_open_batch(first, 0)]
    for axes in islice(product(*choices), _MOST_PLACEMENTS) if choices else ():
        yield {at: axis for at, axis in zip(arrays, axes) if axis >= 0}


def _program(
    walk: Walk, graph: FloatGraph, inputs: Sequence[ValueInfo], batch_axes: Mapping[int, int]
) -> Body:
    with new_program() as program:
        batch, causes = new_batch(), list(graph.problems)
        try:
            for at, (value, declared) in enumerate(zip(graph.inputs, inputs)):
                var = _input(declared, {batch_axes[at]: batch} if at in batch_axes else {})
                walk.values[value] = cast(var, "float32") if var.dtype.endswith("float16") else var
            results = walk.results(graph.main)
            program.results = [] if walk.problems else list(map(as_result, results))
        except UnsupportedError as error:
            causes.append(str(error))
        except MALFORMED:
            causes += [] if walk.problems else ["an output is not made by any node"]
    if causes or walk.problems or not program.results:
        raise ConversionError(*[*causes, *_problems(walk.problems)] or ["it has no outputs"])
    return program


def _input(declared: ValueInfo, given: Mapping[int, Size]) -> Var:
    if declared.kind != "tensor" or declared.shape is None or declared.dtype is None:
        raise UnsupportedError(f"input {declared.name!r} is {declared.type}, and not an array of known rank")
    shape: list[Size] = []
    for axis, size in enumerate(declared.shape):
        if isinstance(size, int) and size >= 0:
            shape.append(given.get(axis, size))
            continue
        atom = Atom(_size_name(str(size), axis, len(declared.shape)))
        atom.is_open_batch = _is_open_batch(declared.shape, axis)
        if declared.shape.count(size) == 1 and not _NO_NAME.fullmatch(str(size)):
            atom.declared = str(size)
        shape.append(Sym({(atom,): 1}))
    dtype = declared.dtype.name if declared.dtype.name.endswith("float16") else computed_type(declared.dtype)
    return parameter(Type(dtype, tuple(shape)), declared.name)


def _size_name(stated: str, axis: int, rank: int) -> str:
    if "batch" in stated.lower():
        return "batch"
    if _PLAIN_NAME.fullmatch(stated) and not _NO_NAME.fullmatch(stated):
        return stated
    if axis == 0 and rank > 1:
        return "batch"
    return _SIDES[axis - rank] if rank > 3 and axis > 1 and rank - axis <= len(_SIDES) else "length"


def _problems(causes: Mapping[Op, str]) -> Iterable[str]:
    alike: dict[tuple[str, str], list[Op]] = {}
    for op, cause in causes.items():
        name = f"{op.domain}.{op.node.op_type}" if op.domain else op.type
        alike.setdefault((name, cause or "this operator cannot be written"), []).append(op)
    for (name, cause), (first, *more) in alike.items():
        others = f" and {counted(len(more), 'other')}" if more else ""
        yield f"{name!r} (node {first.name or first.output.name!r}{others}): {cause}"
