"""Gives the program its inputs and results, and frees the batch size where the graph allows it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product

from converter.errors import ConversionError
from converter.generation.batching import batch_in, is_batch, new_batch
from converter.generation.building import new_program, parameter
from converter.generation.lowering.call import computed_type
from converter.generation.lowering.constants import Constants
from converter.generation.lowering.walking import CONTROL, RULES, Walk, as_result
from converter.generation.primitives.arithmetic import cast
from converter.generation.program import Body, MixedBatchError, Type, UnsupportedError, Var
from converter.generation.sizes import Size, unknown
from converter.graph import MALFORMED, FloatGraph, Op, Value
from converter.layers.finding import Network
from converter.layers.names import BY_NODE
from converter.reader import Model, ValueInfo
from converter.text import counted

_MOST_PLACEMENTS = 12
_NO_NAME = re.compile(r"\?|none|-?\d*|dynamic|unknown|any", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"(?!unk_|dim|s\d|[hw]$)[a-z][a-z_]{1,24}")
_SIDES = ("depth", "height", "width")


def lower(model: Model, network: Network, frees_batch: bool = True) -> Body:
    """Raises ConversionError, with every operation that cannot be written."""
    graph = network.graph
    constants = Constants(model, network)
    unknown_ops = {
        op: "" for op in graph.ops if op.domain or (op.type not in RULES and op.type not in CONTROL)
    }
    if unknown_ops or graph.problems:
        # The walk adds what else is wrong, wherever it gets past these.
        walk = Walk(constants, {}, len(graph.ops))
        walk.problems |= unknown_ops
        with suppress(ConversionError):
            _program(walk, graph, {})
        raise ConversionError(*graph.problems, *_problems(walk.problems))
    names = {op: use.layer.name for use in network.uses if use.layer.named_by != BY_NODE for op in use.ops}
    for axes in _batch_placements(graph) if frees_batch else ():
        with suppress(MixedBatchError, ConversionError):
            program = _program(Walk(constants, names, len(graph.ops)), graph, axes)
            if all(is_batch(size) for var in program.results for size in var.shape if batch_in(size)):
                return program
    return _program(Walk(constants, names, len(graph.ops)), graph, {})


def _batch_placements(graph: FloatGraph) -> Iterator[dict[Value, int]]:
    """By input, the axis that may be a batch fixed at 1; the likeliest choice first."""
    shapes = {
        value: value.declared.shape for value in graph.inputs if value.declared and value.declared.shape
    }
    arrays = {value: shape for value, shape in shapes.items() if len(shape) > 1}
    if not arrays or next(iter(arrays.values()))[0] != 1:
        return
    first, *others = arrays
    choices = [[axis for axis, size in enumerate(arrays[value]) if size == 1] or [-1] for value in others]
    for axes in islice(product(*choices), _MOST_PLACEMENTS):
        yield {value: axis for value, axis in zip([first, *others], (0, *axes)) if axis >= 0}


def _program(walk: Walk, graph: FloatGraph, batch_axes: Mapping[Value, int]) -> Body:
    with new_program() as program:
        batch = new_batch()
        try:
            for value in graph.inputs:
                assert value.declared
                var = _input(value.declared, {batch_axes[value]: batch} if value in batch_axes else {})
                walk.values[value] = cast(var, "float32") if var.dtype.endswith("float16") else var
            results = walk.results(graph.main)
            program.results = [] if walk.problems else list(map(as_result, results))
        except MALFORMED as error:
            if not walk.problems:
                cause = (
                    str(error) if isinstance(error, UnsupportedError) else "an output is not made by any node"
                )
                raise ConversionError(cause) from error
    if walk.problems:
        raise ConversionError(*_problems(walk.problems))
    return program


def _input(declared: ValueInfo, given: Mapping[int, Size]) -> Var:
    if declared.kind != "tensor" or declared.shape is None or declared.dtype is None:
        raise UnsupportedError(
            f"input {declared.name!r} is {declared.type}; only arrays of known rank can be written"
        )
    shape: list[Size] = []
    for axis, size in enumerate(declared.shape):
        if axis in given or (isinstance(size, int) and size >= 0):
            shape.append(given.get(axis, size))  # type: ignore[arg-type]
            continue
        shape.append(open_size := unknown(_size_name(str(size), axis, len(declared.shape))))
        if open_size.atom and declared.shape.count(size) == 1 and not _NO_NAME.fullmatch(str(size)):
            open_size.atom.declared = str(size)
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
