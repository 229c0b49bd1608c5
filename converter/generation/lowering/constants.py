"""Decides what each constant of the file is: a parameter, a fixed array, or numbers for the source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from converter.generation.building import constant
from converter.generation.lowering.call import MOST_NUMBERS, as_array, computed_type, listed, numbers_of
from converter.generation.primitives import shaping
from converter.generation.program import Var
from converter.graph import FloatGraph, Op, Value, tied_copies
from converter.layers import Network
from converter.layers.entries import recipe
from converter.layers.leftovers import MASKED_BELOW
from converter.layers.names import own_name
from converter.reader import Model
from converter.tensor import DTYPES, Array, steps

_LARGEST_INSPECTED, _LARGEST_VECTOR = 1 << 22, 1 << 14
_FEW_FLOATS = 4
_CODING = ("QuantizeLinear", "DequantizeLinear")
_BIASED = ("Conv", "ConvTranspose", "Gemm")


class Constants:
    def __init__(self, model: Model, network: Network) -> None:
        self._in_layers = {source for use in network.uses for source in use.layer.sources}
        self._learned = self._in_layers | {entry.sources[0] for entry in network.loose.values()}
        self._tied, self._copies = _in_several_forms(model, network.graph), _stored_twice(network.graph)
        self._known: dict[object, Var] = {}

    def lowered(self, value: Value, lower: Callable[[Op], Any], reader: Op | None = None) -> Any:
        """`lower` gives the outputs of an operation that the float graph has folded."""
        if value in self._copies:
            original, is_turned = self._copies[value]
            var = as_array(self.lowered(original, lower))
            return shaping.swap_last(var) if is_turned else var
        maker = None if value.is_renamed else value.folded_from
        # A weight that is used in two forms stays one parameter, from which the model makes both.
        if maker and maker.type not in _CODING and not self._tied.isdisjoint(value.weight.sources[:1]):
            return lower(maker)[maker.outputs.index(value)]
        key = recipe(value.weight), value.alias if value.is_renamed else ""
        is_bias = reader is not None and reader.type in _BIASED and reader.input(2) is value
        kernel = recipe(reader.input(1).constant) if reader and is_bias else None
        return self._known.get(key) or self._known.get((key, kernel)) or self._new(value, key, kernel)

    def _new(self, value: Value, key: object, kernel: object) -> Any:
        """`kernel` stands for the weight whose bias this is, if it is one."""
        dtype = computed_type(value.weight.tensor.dtype)
        entry = steps.cast(value.weight, DTYPES[dtype])
        is_learned = (
            "float" in dtype and entry.tensor.size > 0 and not self._learned.isdisjoint(entry.sources)
        )
        is_layers = not self._in_layers.isdisjoint(entry.sources)
        var = constant(entry, value.alias, is_learned)
        if entry.tensor.size > (_LARGEST_VECTOR if is_layers else _LARGEST_INSPECTED):
            return self._known.setdefault(key, var)
        data = entry.tensor.numpy()
        is_uniform = not data.size or bool((data == data.flat[0]).all())
        if is_learned and (is_layers or _looks_learned(data, is_uniform, value.alias)):
            # Exporters merge equal parameters, and uniform ones are equal only until they are trained.
            is_merged = is_uniform and data.size > 1 and not kernel
            return var if is_merged else self._known.setdefault((key, kernel) if is_uniform else key, var)
        return _spelled(data, is_uniform) or self._known.setdefault(key, constant(entry, value.alias))


def _in_several_forms(model: Model, graph: FloatGraph) -> set[str]:
    """The stored tensors that are read whole in more than one way, such as plain and transposed."""
    forms: dict[str, set[object]] = {}
    for value in (value for op in graph.ops for value in op.operands()):
        entry = value.constant
        stored = model.tensors.get(entry.sources[0]) if entry and entry.sources else None
        if entry and stored and stored.size == entry.tensor.size > 1 and not value.is_renamed:
            forms.setdefault(entry.sources[0], set()).add(recipe(entry))
    return {source for source, each in forms.items() if len(each) > 1}


def _stored_twice(graph: FloatGraph) -> dict[Value, tuple[Value, bool]]:
    """By copy: the value that it repeats, and whether it is that transposed."""
    matrices = (value for op in graph.ops for value in op.inputs if value.constant and value.rank == 2)
    originals, copies = {recipe(value.weight): value for value in matrices}, {}
    for value, first in tied_copies(graph, exact_too=True):
        is_turned = recipe(first) not in originals
        if original := originals.get(recipe(steps.transpose(first) if is_turned else first)):
            copies[value] = original, is_turned
    return copies


def _looks_learned(data: Array, is_uniform: bool, name: str) -> bool:
    """Of a constant that belongs to no layer."""
    if not is_uniform:
        return not ((data < MASKED_BELOW).any() or not np.isfinite(data).all() or np.isin(data, (0, 1)).all())
    if data.size > 1:
        return own_name(name) is not None
    # Training leaves no round numbers. TensorFlow names its literals as it names its variables.
    is_round = np.float32(f"{data.item():.4g}") == np.float32(data.item())
    is_literal = is_round or name.isdigit() or "const" in name.lower()
    return not is_literal or (own_name(name) is not None and "/" not in name)


def _spelled(data: Array, is_uniform: bool) -> Any:
    """What the source can say by itself, or None."""
    dtype = data.dtype.name
    if data.size <= (_FEW_FLOATS if "float" in dtype else MOST_NUMBERS):
        return numbers_of(listed(data), dtype, data.shape)
    if is_uniform:
        return shaping.full(data.shape, listed(data.ravel()[:1])[0], dtype)
    if "int" in dtype and np.array_equal(data.ravel(), np.arange(data.size)):
        return shaping.reshape(shaping.arange(0, data.size, 1, dtype), data.shape)
    return None
