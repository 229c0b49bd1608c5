"""Decides what each constant of the file is: a parameter, a fixed array, or numbers for the source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from converter.generation.building import constant
from converter.generation.lowering.call import MOST_NUMBERS, as_array, computed_type, listed, numbers_of
from converter.generation.primitives import shaping
from converter.generation.program import Var
from converter.graph import Op, Value, tied_copies
from converter.layers.entries import recipe
from converter.layers.finding import Network
from converter.layers.leftovers import MASKED_BELOW
from converter.layers.names import own_name
from converter.reader import Model
from converter.tensor import DTYPES, Array, Entry, steps

_LARGEST_INSPECTED, _LARGEST_VECTOR = 1 << 22, 1 << 14
_FEW_FLOATS = 4
_BIASED = ("Conv", "ConvTranspose", "Gemm")


class Constants:
    def __init__(self, model: Model, network: Network) -> None:
        self._in_layers = {source for use in network.uses for source in use.layer.sources}
        self._learned = self._in_layers | {entry.sources[0] for entry in network.loose.values()}
        self._known: dict[object, Var] = {}
        forms: dict[str, set[object]] = {}
        for op in network.graph.ops:
            for value in op.operands():
                entry = value.constant
                if entry and entry.sources and entry.tensor.size > 1 and not value.is_renamed:
                    stored = model.tensors.get(entry.sources[0])
                    if stored and stored.size == entry.tensor.size:
                        forms.setdefault(entry.sources[0], set()).add(recipe(entry))
        self._tied = {source for source, each in forms.items() if len(each) > 1}
        originals = {
            recipe(value.weight): value
            for op in network.graph.ops
            for value in op.inputs
            if value.constant and value.rank == 2
        }
        # By copy: the value that it repeats, and whether it is that transposed.
        self._copies: dict[Value, tuple[Value, bool]] = {}
        for value, first in tied_copies(network.graph, exact_too=True):
            is_turned = recipe(first) not in originals
            if original := originals.get(recipe(steps.transpose(first) if is_turned else first)):
                self._copies[value] = original, is_turned

    def lowered(self, value: Value, lower: Callable[[Op], Any], reader: Op | None = None) -> Any:
        """`lower` gives the outputs of an operation that the float graph has folded."""
        if value in self._copies:
            original, is_turned = self._copies[value]
            var = as_array(self.lowered(original, lower))
            return shaping.swap_last(var) if is_turned else var
        entry, maker = value.weight, value.folded_from
        # A weight that is used in two forms stays one parameter, from which the model makes both.
        if entry.sources and entry.sources[0] in self._tied and maker and not value.is_renamed:  # noqa: SIM102
            if "Quantize" not in maker.type and "Dequantize" not in maker.type:
                return lower(maker)[maker.outputs.index(value)]
        dtype = computed_type(entry.tensor.dtype)
        key = recipe(entry), value.alias if value.is_renamed else ""
        is_bias = reader is not None and reader.type in _BIASED and reader.input(2) is value
        # A bias that goes with one kernel is shared as far as that kernel is.
        own = key, recipe(reader.input(1).constant) if reader and is_bias else None
        if own in self._known:
            return self._known[own]
        if key in self._known:
            return self._known[key]
        entry = steps.cast(entry, DTYPES[dtype])
        is_learned = "float" in dtype and entry.tensor.size and not self._learned.isdisjoint(entry.sources)
        is_layers = not self._in_layers.isdisjoint(entry.sources)
        if entry.tensor.size > (_LARGEST_VECTOR if is_layers else _LARGEST_INSPECTED):
            return self._keep(key, entry, value, bool(is_learned))
        data = entry.tensor.numpy()
        is_uniform = bool((data == data.flat[0]).all()) if data.size else True
        is_named = (
            is_layers
            or (own_name(value.alias) is not None and "/" not in value.alias)
            or (data.size > 1 and own_name(value.alias) is not None)
        )
        if (
            is_learned
            and is_uniform
            and (is_named or (data.size == 1 and _looks_learned(data.item(), value.alias)))
        ):
            # Exporters merge equal parameters, and such ones are equal only until they are trained.
            if own[1] or data.size == 1:
                return self._keep(own, entry, value, True)
            return constant(entry, value.alias, is_trainable=True)
        if is_learned and not is_uniform and (is_layers or not _is_mask(data)):
            return self._keep(key, entry, value, True)
        if data.size <= (_FEW_FLOATS if "float" in dtype else MOST_NUMBERS):
            return numbers_of(listed(data), dtype, data.shape)
        if is_uniform:
            return shaping.full(data.shape, listed(data.ravel()[:1])[0], dtype)
        if "int" in dtype and np.array_equal(data.ravel(), np.arange(data.size)):
            return shaping.reshape(shaping.arange(0, data.size, 1, dtype), data.shape)
        return self._keep(key, entry, value, False)

    def _keep(self, key: object, entry: Entry, value: Value, is_trainable: bool) -> Var:
        var = self._known[key] = constant(entry, value.alias, is_trainable)
        return var


def _looks_learned(number: float, name: str) -> bool:
    """Training leaves no round numbers."""
    return not (
        np.float32(f"{number:.4g}") == np.float32(number) or name.isdigit() or "const" in name.lower()
    )


def _is_mask(data: Array) -> bool:
    return bool((data < MASKED_BELOW).any() or not np.isfinite(data).all() or np.isin(data, (0, 1)).all())
