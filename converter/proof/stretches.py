"""Cuts a model that magnifies rounding into stretches, each of which can be compared.

The sine of a large phase, or the angle of a tiny number, makes two right runs disagree from there on. At a
cut, the ONNX model goes on from the port's own value. The port runs as it always does. Where the cuts lie
is a guess, and any guess is sound, since the value at each cut is judged like an output.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from converter.graph import Body, Op, Value
from converter.graph.values import SHAPE_READERS
from converter.proof.drift import LEAST_NEARNESS, differs, nearness, sample_of
from converter.proof.live import Observation
from converter.proof.outputs import axis_orders, errors_of
from converter.proof.reference import Reference
from converter.tensor import Array

# A value that is off by more than this share of its largest element has drifted.
_DRIFT = 2e-4
_MOST_DRIFTS = 8


class Cut(NamedTuple):
    """`array` is the port's value, in the shape of the ONNX model's. It enters or leaves the module `path`.

    A cut at a module's output keeps the rounding of earlier layers out of the steps that magnify it.
    """

    path: str
    is_input: bool
    node: str
    array: Array

    @property
    def name(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of {self.path or 'the model'!r}"


def restarted(whole: Reference, cuts: Mapping[Value, Cut], end: Value | None = None) -> Reference:
    """The ONNX model as it goes on from the cuts: to its outputs, or only to the value at one cut."""
    given = {value: cut.array for value, cut in cuts.items() if value is not end}
    outputs = whole.graph.outputs if end is None else [end]
    graph = copy.copy(whole.graph)
    graph.main = Body(graph.inputs, _leading_to(outputs, graph.main.ops, given), outputs)
    graph.ops = list(graph.main.all_ops())
    part = Reference(whole.model, graph)
    part.replaced = whole.replaced | given
    part.output_names = whole.output_names if end is None else [cuts[end].name]
    part.is_whole = False
    return part


def find_cuts(whole: Reference, feed: Mapping[str, Array], calls: Sequence[Observation]) -> dict[Value, Cut]:
    """In the order of the graph. Raises ModelError."""
    cuts: dict[Value, Cut] = {}
    makers = {op.output: op for op in whole.graph.main.ops if len(op.outputs) == 1}
    done = 0
    for _ in range(_MOST_DRIFTS):
        arrays = restarted(whole, cuts).computed_values(feed)
        twins = _Twins({value: array for value, array in arrays.items() if value in makers}, makers)
        if (drifted := next(_drifted_inputs(twins, calls, done), None)) is None:
            break
        done, value, cut = drifted
        outputs = dict(filter(None, (twins.nearest(call, is_input=False) for call in calls[: done - 1])))
        before = _leading_to([value], whole.graph.main.ops, {*outputs, *cuts}, SHAPE_READERS)
        cuts |= {read: outputs[read] for op in before for read in op.reads() if read in outputs} | {
            value: cut
        }
        del arrays, twins
    return {value: cuts[value] for value in makers if value in cuts}


def _drifted_inputs(
    twins: _Twins, calls: Sequence[Observation], start: int
) -> Iterator[tuple[int, Value, Cut]]:
    """Each with the number of calls up to it."""
    for count, call in enumerate(calls[start:], start + 1):
        if (given := twins.nearest(call, is_input=True)) and twins.has_drifted(*given):
            # If its output is right, the file only splits the work between the layers in another way.
            result = twins.nearest(call, is_input=False)
            if result is None or twins.has_drifted(*result):
                yield count, *given


def _leading_to(
    ends: Sequence[Value], ops: Sequence[Op], known: Collection[Value], ignored: Collection[str] = ()
) -> list[Op]:
    needed, found = {value for value in ends if value not in known}, []
    for op in reversed(ops):
        if op.type not in ignored and not needed.isdisjoint(op.outputs):
            found.append(op)
            needed.update(value for value in op.reads() if value and value not in known)
    return found[::-1]


class _Twins:
    """Finds the ONNX value that is nearest to a module's, element by element."""

    def __init__(self, arrays: Mapping[Value, Array], makers: Mapping[Value, Op]) -> None:
        self._arrays, self._makers = arrays, makers
        self._by_size: dict[int, list[Value]] = {}
        for value, array in arrays.items():
            if array.dtype.kind == "f" and array.size:
                self._by_size.setdefault(array.size, []).append(value)
        self._samples = {
            size: np.stack([sample_of(arrays[value]) for value in values])
            for size, values in self._by_size.items()
        }

    def nearest(self, call: Observation, is_input: bool) -> tuple[Value, Cut] | None:
        """Of equal values the first, from which the others are made."""
        array = call.input if is_input else next(iter(call.outputs), None)
        if array is None or array.dtype.kind != "f" or array.size not in self._by_size:
            return None
        views, values = axis_orders(array), self._by_size[array.size]
        shares = np.stack([nearness(self._samples[array.size], sample_of(view)) for view in views], 1)
        found = []
        for at, order in np.argwhere(shares >= max(0.9 * shares.max(), LEAST_NEARNESS)):
            wanted = self._arrays[values[at]]
            found.append((values[at], views[order].reshape(wanted.shape).astype(wanted.dtype, copy=False)))
        if not found:
            return None
        value, own = min(found, key=lambda pair: errors_of(self._arrays[pair[0]], pair[1]).sum(dtype=float))
        return value, Cut(call.path, is_input, self._makers[value].name, np.ascontiguousarray(own))

    def has_drifted(self, value: Value, cut: Cut) -> bool:
        return differs(self._arrays[value], cut.array, _DRIFT)
