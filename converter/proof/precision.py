"""Finds out which rounding, beyond float32's, lies between a file and its port."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from converter.graph import Value
from converter.proof.live import LiveModel
from converter.proof.reference import Reference
from converter.tensor import DTYPES, Array, Tensor
from converter.tensor.base import piece_array

# The largest relative error of rounding to each type.
FLOAT32 = 2.0**-24
_UNITS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
_SAMPLE = 4096


class Precision:
    """`arithmetic` is the rounding unit of the port's activations.

    `stored` names the types in the weights file that the port was loaded from, if it was.
    """

    def __init__(
        self, reference: Reference, live: LiveModel, inputs: Mapping[str, Array], stored: Collection[str] = ()
    ) -> None:
        self._model = reference.model
        self.arithmetic = max([FLOAT32, *(_UNITS.get(name, 0) for name in live.arithmetic(inputs))])
        self._narrow: dict[int, str] = {}
        self._wide: set[int] = set()
        halves = [name for name in reversed(_UNITS) if name in stored]
        for key, parameter in live.survey.parameters.items():
            slot = parameter.slot
            own = [slot.dtype.name] if slot.dtype.name in _UNITS else []
            if slot.dtype.is_float:
                size = int(np.prod(slot.shape))
                if held := own or [name for name in halves if _is_exact_in(live.value(key), name)]:
                    self._narrow[size] = held[0]
                else:
                    self._wide.add(size)
        self._coarsest = max(self._narrow.values(), key=_UNITS.__getitem__, default=None)
        in_file = {tensor.dtype.name for tensor in self._model.weights.values() if tensor.ndim > 1}
        self.is_half = self.arithmetic > FLOAT32 or bool(self._narrow) or not in_file.isdisjoint(_UNITS)

    def of_constant(self, value: Value) -> float:
        """The rounding unit by which the port's copy of a constant may differ from the file's, or 0.

        Nothing is known of which parameter that copy is, so its size has to tell.
        """
        entry = value.weight
        if not (entry.tensor.dtype.is_float and entry.tensor.size):
            return 0
        size, tensors = entry.tensor.size, self._model.tensors
        held = self._narrow.get(size, None if size in self._wide or size == 1 else self._coarsest)
        in_file = max((_UNITS.get(tensors[name].dtype.name, 0) for name in entry.sources[:1]), default=0)
        if not (held or in_file):
            return 0
        sample = _sample(entry.tensor)
        # Numbers such as 1 and 0.5 were never rounded.
        is_round = size == 1 and _is_exact_in(sample, "bfloat16")
        in_port = _UNITS[held] if held and not _is_exact_in(sample, held) else 0
        return max(in_port, 0 if is_round else in_file)


def _sample(tensor: Tensor) -> Array:
    first = piece_array(next(iter(tensor.pieces())), tensor.dtype).view(tensor.dtype.numpy())
    return first[:: max(first.size // _SAMPLE, 1)].astype(np.float32)


def _is_exact_in(values: Array, dtype: str) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(DTYPES[dtype].numpy()).astype(np.float32) == values).all())
